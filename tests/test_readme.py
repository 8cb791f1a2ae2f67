"""The README's commands and snippets, run as they stand except for the ports."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.servers import clean_environment, serving

ROOT = Path(__file__).parents[1]
MAKE, CURL, JOBS, PYTHON = re.findall(
    r"```\w+\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL
)


def run(*command, cwd=ROOT):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = clean_environment(PATH=path, no_proxy="127.0.0.1")
    return subprocess.check_output(command, cwd=cwd, env=environment, text=True)


def test_the_make_targets_start_the_server_and_the_tests():
    serve, test = (run("sh", "-c", f"{line.split('#')[0]} -n") for line in MAKE.splitlines())
    assert re.search(r"bin/pipit serve\b", serve)
    assert re.search(r"bin/pytest\b", test)


@pytest.mark.slow
def test_the_curl_lines_against_the_default_models():
    with serving() as server:
        lines = CURL.replace("http://127.0.0.1:8000", server.url).splitlines()
        text, tokens, cat = (json.loads(run("sh", "-c", line)) for line in lines)
    assert text["text"] == " John. I'm a writer, and"
    assert "cat" in cat["results"][0]["label"]
    assert tokens["tokens"] == [15496, 995]


@pytest.mark.slow
def test_the_other_jobs_and_the_client(tmp_path):
    rows = [f"{size},{'pipit' if size < 50 else 'raven'}" for size in range(0, 100, 5)] * 5
    (tmp_path / "table.csv").write_text("\n".join(["size,species", *rows]))
    (tmp_path / "new.csv").write_text("id,size\na,5\nb,95\n")
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    chat, *files, serve = JOBS.splitlines()
    question = "echo What is the capital of France?"
    assert "Paris" in run("sh", "-c", f"{question} | {chat} --temperature 0", cwd=tmp_path)
    run("sh", "-ec", "\n".join(files), cwd=tmp_path)
    name, bird = map(json.loads, (tmp_path / "replies.jsonl").read_text().splitlines())
    assert (name["text"], bird["finish_reason"]) == (" John. I'm a writer, and", "stop")
    predictions = (tmp_path / "predictions.csv").read_text().splitlines()[1:]
    assert [own.split(",")[:2] for own in predictions] == [["a", "pipit"], ["b", "raven"]]

    models = [tmp_path / m if (tmp_path / m).exists() else m for m in shlex.split(serve)[2:]]
    with serving(*models) as server:
        printed = run(sys.executable, "-c", PYTHON.replace("127.0.0.1:50051", server.grpc_address))
        chat = [{"role": "user", "content": "Name a bird."}]
        text, vectors, _ = printed.rsplit("\n", 2)
        assert text == server.generate(messages=chat, seed=7, max_tokens=20)["text"]
        assert [len(own) for own in json.loads(vectors)] == [384, 384]


def test_every_link_between_the_docs_leads_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "benchmarks/README.md"]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name} links to {target}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
                assert anchor in anchors, f"{page.name} links to {target}#{anchor}"
