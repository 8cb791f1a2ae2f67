"""A server that is told that it is not on Linux, and so takes the ways that it would on macOS."""

import re
import resource

import psutil
import pytest

from benchmarks.request_cost import uploads
from pipit_model import system
from tests.operations.support import has_ended
from tests.support.servers import serving, wait_until


@pytest.fixture
def server(tmp_path, tiny_folder):
    (tmp_path / "sitecustomize.py").write_text(
        "from pipit_model import system; system.IS_LINUX = False"
    )
    with serving(tiny_folder, "digits", environment={"PYTHONPATH": str(tmp_path)}) as server:
        yield server


def read_workbook(server, data):
    return server.http.post("/classify", content=data)


def idle_reader(server):
    assert len(read_workbook(server, uploads.workbook(3)).json()["results"]) == 3
    [launcher] = server.children("table_reader")
    [reader] = launcher.children()
    return reader


@pytest.mark.slow
def test_the_watchdog_caps_a_readers_memory(server):
    reader = idle_reader(server)
    [watchdog] = reader.children()
    assert reader.rlimit(resource.RLIMIT_AS) == resource.getrlimit(resource.RLIMIT_AS)
    response = read_workbook(server, uploads.empty_cells(3_000_000))
    assert response.status_code == 413
    assert "the limit of 160 MiB" in response.json()["error"]["message"]
    wait_until(lambda: has_ended(watchdog))
    assert idle_reader(server) != reader


@pytest.mark.slow
def test_the_watchdog_ends_children_with_their_parents(server):
    reply = server.generate(prompt="A small bird", regex="[a-z]{9}", max_tokens=16)
    assert re.fullmatch("[a-z]{9}", reply["text"])
    reader, worker = idle_reader(server), server.worker
    family = psutil.Process(server.process.pid).children(recursive=True)
    reader.parent().kill()
    wait_until(lambda: has_ended(reader))  # although its link to the server is still open
    worker.suspend()  # so that it cannot notice that its socket closes
    wait_until(lambda: worker.status() == psutil.STATUS_STOPPED)
    server.process.kill()
    wait_until(lambda: all(map(has_ended, family)))


@pytest.mark.parametrize(
    ("limits", "asked"),
    [((256, resource.RLIM_INFINITY), 10_240), ((1024, 500_000), 500_000)],
    ids=["macOS", "Linux"],
)
def test_no_more_open_files_are_asked_for_than_are_granted(monkeypatch, limits, asked):
    calls = []
    monkeypatch.setattr(resource, "getrlimit", lambda kind: limits)
    monkeypatch.setattr(resource, "setrlimit", lambda kind, new: calls.append(new))
    system.allow_many_open_files()
    assert calls == [(asked, limits[1])]
