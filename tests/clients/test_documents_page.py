"""The program of docs/documents.md, with the real LlamaIndex, finds one sentence in a long text."""

import itertools
import json
import re
from pathlib import Path

import pytest

from tests.support.manual import ROOT, run
from tests.support.programs import require
from tests.support.servers import serving

pytestmark = pytest.mark.slow

PAGE = (ROOT / "docs/documents.md").read_text()
QUESTION, ANSWER = re.search(r'\$ python ask.py "(.*)"\n(.*) \(', PAGE).groups()
REPORT = """
import json
chunks = [node.text for node in index.docstore.docs.values()]
print(json.dumps({"best": answer.source_nodes[0].text, "chunks": chunks}))
"""


def test_the_program_loses_no_text_and_finds_the_answer(tmp_path):
    """On a server with a key. A smaller model chats, so its words are not checked."""
    python = require(Path("/opt/pipit-llama-index/bin/python"))
    animals, places = ("pipits", "terns", "seals", "skuas"), ("jetty", "marsh", "cliffs", "reef")
    english = [
        f"On day {day}, the wardens count the {animal} near the {place}, and note the tide."
        for day, animal, place in itertools.product(range(5), animals, places)
    ]
    english.insert(70, ANSWER)
    russian = [f"Смотрители считают чаек и пишут в журнал {number}." for number in range(30)]
    (tmp_path / "documents").mkdir()
    (tmp_path / "documents/handbook.txt").write_text("\n\n".join(english))
    (tmp_path / "documents/журнал.md").write_text(" ".join(russian))

    *encoders, chat = re.search(r"pipit serve (.*)", PAGE)[1].split()
    smaller = f"{chat.partition('/')[2]}=HuggingFaceTB/SmolLM2-135M-Instruct"
    config = tmp_path / "pipit.toml"
    config.write_text(f'[models."{chat.partition("/")[2]}"]\nmax_tokens = 8')
    with serving(*encoders, smaller, "--api-key", "key", "--config", config) as server:
        program = re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1] + REPORT
        program = program.replace("http://127.0.0.1:8000", server.url)
        printed = run(python, "-c", program, QUESTION, cwd=tmp_path, PIPIT_API_KEY="key")
        server.http.headers["authorization"] = "Bearer key"
        assert server.metric("truncated_texts_total") == 0
        assert server.metric("requests_total", endpoint="rerank", outcome="ok") == 1

    *_, answer, report = printed.splitlines()
    assert answer.endswith(" (handbook.txt)")
    found = json.loads(report)
    assert ANSWER in found["best"]
    for sentence in english + russian:
        assert any(sentence in chunk for chunk in found["chunks"])
