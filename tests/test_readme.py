"""The README's commands and snippets, run as they stand except for the ports."""

import json
import re
import shlex

import pytest
from openai import OpenAI

from tests.support.manual import ROOT, check_page, run
from tests.support.servers import serving

MAKE, JOBS = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)


def test_the_make_targets_start_the_server_and_the_tests():
    serve, test = (run("sh", "-c", f"{line.split('#')[0]} -n") for line in MAKE.splitlines())
    assert re.search(r"bin/pipit serve\b", serve)
    assert re.search(r"bin/pytest\b", test)


@pytest.mark.slow
def test_each_example_prints_what_the_page_shows(tmp_path):
    with serving() as server:
        check_page("README.md", server, tmp_path)


@pytest.mark.slow
def test_ones_own_models_and_files(tmp_path):
    rows = [f"{size},{'pipit' if size < 50 else 'raven'}" for size in range(0, 100, 5)] * 5
    (tmp_path / "table.csv").write_text("\n".join(["size,species", *rows]))
    (tmp_path / "new.csv").write_text("id,size\na,5\nb,95\n")
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    chat, *files, serve = (line.partition("#")[0] for line in JOBS.splitlines())
    question = "echo What is the capital of France?"
    assert "Paris" in run("sh", "-c", f"{question} | {chat} --temperature 0", cwd=tmp_path)
    run("sh", "-ec", "\n".join(files), cwd=tmp_path)
    name, bird = map(json.loads, (tmp_path / "replies.jsonl").read_text().splitlines())
    assert (name["text"], bird["finish_reason"]) == (" John. I'm a writer, and", "stop")
    predictions = (tmp_path / "predictions.csv").read_text().splitlines()[1:]
    assert [line.split(",")[:2] for line in predictions] == [["a", "pipit"], ["b", "raven"]]

    models = [tmp_path / m if (tmp_path / m).exists() else m for m in shlex.split(serve)[2:]]
    with serving(*models) as server, OpenAI(base_url=f"{server.url}/v1", api_key="-") as client:
        names = [model.id for model in client.models.list()]
        assert names == ["SmolLM2-135M-Instruct", "all-MiniLM-L6-v2"]
        assert (
            len(client.embeddings.create(model=names[1], input="A bird.").data[0].embedding) == 384
        )


def test_every_link_between_the_docs_leads_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "benchmarks/README.md"]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name} links to {target}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
                assert anchor in anchors, f"{page.name} links to {target}#{anchor}"
