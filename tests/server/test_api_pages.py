"""The examples of the pages on the API, each against what its page says that it prints."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.servers import clean_environment

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
# These fields are the same at every run. Of the others, only the names are compared.
STEADY = {"text", "token_ids", "tokens", "finish_reason", "label", "message", "name", "shape"}


def examples():
    for page in ("api", "dialects", "tools"):
        text = (ROOT / f"docs/{page}.md").read_text()
        for block in re.findall(r"```console\n(.*?)```", text, re.DOTALL):
            for command, printed in re.findall(r"^\$ (.*)\n([^$]*)", block, re.MULTILINE):
                yield ["sh", "-c", command], printed
        for code, printed in re.findall(r"```python\n([^`]*)```\n\n```text\n([^`]*)```", text):
            yield [sys.executable, "-c", code], printed


def run(command, server):
    *program, code = command
    code = code.replace("http://127.0.0.1:8000", server.url)
    code = code.replace("127.0.0.1:50051", server.grpc_address)
    environment = clean_environment(no_proxy="127.0.0.1")
    return subprocess.check_output([*program, code], cwd=ROOT, env=environment, text=True)


def steady(printed):
    """Of JSON, what does not vary. Of a stream, the names in its last event. Else the first line.

    So SmolLM2 can stand in for the larger model that the example of tools names.
    """

    def kept(pairs):
        return {k: v if k in STEADY or isinstance(v, list | dict) else None for k, v in pairs}

    if printed.startswith("data: "):
        return json.loads(printed.rpartition("data: ")[2]).keys()
    if printed.startswith("{"):
        return json.loads(printed, object_pairs_hook=kept)
    return printed.splitlines()[0]


@pytest.mark.parametrize(("command", "printed"), list(examples()), ids=lambda _: "")
def test_example(request, command, printed):
    server = request.getfixturevalue("encoders" if "minilm" in command[-1] else "server")
    assert steady(run(command, server)) == steady(printed)
