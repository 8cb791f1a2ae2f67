"""The snippets of docs/clients.md. .ci/check-client-install runs the one that installs."""

import os
import re
import sys
from pathlib import Path

import pytest

from tests.support.servers import serving

pytestmark = pytest.mark.slow

PAGE = (Path(__file__).parents[2] / "docs/clients.md").read_text()
SNIPPETS = [
    snippet
    for snippet in re.findall(r"```(\w+)\n(.*?)```", PAGE, re.DOTALL)
    if not snippet[1].startswith("pip install")
]
# Something that each one prints, in the page's order.
PRINTED = {
    "client": "[15496, 995]\nEgyptian cat\n",
    "async": "']\n",
    "library": " John. I'm a writer, and\n",
    "commands": "digit.csv: 3 100.0%",
    "locust": "Aggregated",
}


@pytest.fixture
def target(request, name, tiny_folder):
    """Locust calls every model, and one of the shared server's is made to fail."""
    if name != "locust":
        yield request.getfixturevalue("server")
        return
    with serving(f"tiny={tiny_folder}", "digits") as server:
        yield server


@pytest.mark.parametrize(("name", "snippet"), [*zip(PRINTED, SNIPPETS, strict=True)], ids=PRINTED)
def test_snippet(run, target, name, snippet):
    language, code = snippet
    assert "Client()" not in code  # the default URL is not the tests' to call
    code = code.replace("http://127.0.0.1:8000", target.url)
    code = code.replace("127.0.0.1:50051", target.grpc_address)
    brief = "--run-time 2 --stop-timeout 60 --max-first-token-ms 1e6 --max-latency-ms 1e6"
    code = code.replace("--run-time 30", brief)
    shell = [sys.executable, "-c"] if language == "python" else ["sh", "-ec"]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = run(*shell, code, PIPIT_URL=target.url, PATH=path)
    assert done.returncode == 0, done.stderr
    assert PRINTED[name] in done.stdout + done.stderr
