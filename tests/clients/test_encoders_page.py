"""The examples of docs/encoders.md give what the page shows."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest

from tests.support.servers import serving

pytestmark = pytest.mark.slow

PAGE = (Path(__file__).parents[2] / "docs/encoders.md").read_text()
CALLS = re.findall(r"curl \S+:8000(/\w+) -d '(.*)'\n```\n\n```json\n([^`]*)```", PAGE)


@pytest.fixture(scope="module")
def server():
    command = re.search(r"pipit serve ([^`]*)```", PAGE)[1]
    with serving(*shlex.split(command.replace("\\\n", " "))) as server:
        yield server


@pytest.mark.parametrize(("path", "body", "shown"), CALLS, ids=[call[0] for call in CALLS])
def test_each_call(server, path, body, shown):
    expected = json.loads(shown, parse_float=lambda text: pytest.approx(float(text), abs=2e-3))
    assert server.post(path, json.loads(body)) == expected


def test_the_program(server, run):
    assert len(CALLS) == PAGE.count("curl ")
    program, shown = re.search(r"```python\n([^`]*)```\n\n```text\n([^`]*)```", PAGE).groups()
    done = run(sys.executable, "-c", program.replace("http://127.0.0.1:8000", server.url))
    assert done.stdout == shown
