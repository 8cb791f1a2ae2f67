"""Runs the examples of a page, and compares what they print with what the page shows."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support.servers import clean_environment

ROOT = Path(__file__).parents[2]
_EXAMPLE = re.compile(
    r"```console\n([^`]*)```|```python\n([^`]*)```\n\n```text\n(.*?)```", re.DOTALL
)
# The machine that runs the tests may be busy, and its speed is not what they check.
_BRIEF_LOAD = (
    "--users 10 --spawn-rate 10 --run-time 10 --stop-timeout 120 "
    "--max-first-token-ms 1e6 --max-latency-ms 1e6"
)


def examples(page):
    """Each shell command or Python program in order, with the output that the page shows."""
    for session, program, printed in _EXAMPLE.findall((ROOT / page).read_text()):
        for command, shown in re.findall(r"^\$ (.*)\n([^$]*)", session, re.MULTILINE):
            yield ["sh", "-ec", command.replace("--run-time 30", _BRIEF_LOAD)], shown
        if program:
            yield [sys.executable, "-c", program], printed


def run(*command, cwd=ROOT, **variables):
    """Gives standard output and standard error together, as a terminal would."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = clean_environment(PATH=path, no_proxy="127.0.0.1", **variables)
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run(command, cwd=cwd, env=environment, text=True, **streams)
    assert done.returncode == 0, done.stdout
    return done.stdout


def check_page(page, server, folder):
    """Whitespace does not count, `…` stands for anything, and progress may come first."""
    for name in ("docs", "clients"):
        (folder / name).symlink_to(ROOT / name)
    found = list(examples(page))
    assert len(found) > 5
    for (*program, code), shown in found:
        assert "Client()" not in code  # the default URL is not the tests' to call
        code = code.replace("http://127.0.0.1:8000", server.url)
        code = code.replace("127.0.0.1:50051", server.grpc_address)
        printed = run(*program, code, cwd=folder, PIPIT_URL=server.url)
        pattern = ".*?".join(map(re.escape, "".join(shown.split()).split("…")))
        assert re.search(f"{pattern}$", "".join(printed.split())), (code, printed)
