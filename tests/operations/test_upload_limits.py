"""Uploads are decoded in limited processes, which end with their requests and may be replaced."""

import contextlib
import io
import signal
import socket
import subprocess
import sys
import time

import grpc
import psutil
import pyarrow
import pytest
import torch
from PIL import Image

from benchmarks.request_cost import uploads
from pipit_model import export_classifier
from pipit_proto.v1 import inference_pb2 as pb
from tests.operations.support import has_ended
from tests.support.servers import Refused, as_refusal, serving, wait_until

pytestmark = pytest.mark.slow

SMALL_WORKBOOK = uploads.workbook(3)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("readers") / "pictures"
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 8 * 8, 2))
    export_classifier(network, folder, labels="ab", image_shape=(3, 8, 8))
    return "digits", folder, "--threads", 1


@pytest.fixture(scope="module")
def server(models):
    with serving(*models) as server:
        yield server
        assert "Traceback" not in server.log


def picture(side, kind="PNG", **options):
    Image.new("RGB", (side, side), "teal").save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def send(server, data, query=""):
    return server.http.post(f"/classify?{query}", content=data)


def readers(server, kind):
    return [child for x in server.children(f"{kind}_reader") for child in x.children()]


def long_jobs(server, kind, count=1, other_than=()):
    """Waits for so many readers that are past their brief try, as their niceness shows."""

    def found():
        with contextlib.suppress(psutil.NoSuchProcess):
            usual = psutil.Process(server.process.pid).nice()
            jobs = [x for x in readers(server, kind) if x.nice() > usual and x not in other_than]
            jobs = [job for job in jobs if not has_ended(job)]
            return jobs if len(jobs) == count else None

    return wait_until(found)


def wait_for_idle_readers(server, kind="picture"):
    def are_idle():
        with contextlib.suppress(psutil.NoSuchProcess):
            before = {x: x.cpu_times() for x in readers(server, kind)}
            time.sleep(0.3)
            is_still = before == {x: x.cpu_times() for x in readers(server, kind)}
            return is_still and all(x.status() == psutil.STATUS_SLEEPING for x in before)

    wait_until(are_idle, 30)


def large_and_endless():
    """It is a long job from the start."""
    return uploads.repeated_scans(20_000, side=4100)


@pytest.mark.parametrize(
    "make",
    [
        lambda: uploads.empty_cells(3_000_000),
        lambda: uploads.many_styles(3_000_000),
        lambda: uploads.wide_values(300_000),
    ],
    ids=["cells", "styles", "parquet"],
)
def test_a_table_past_the_memory_limit_is_refused_and_the_front_end_stays_small(server, make):
    front_end = psutil.Process(server.process.pid)
    before, response = front_end.memory_info().rss, send(server, make())
    assert response.status_code == 413
    assert "the limit of 160 MiB" in response.json()["error"]["message"]
    assert front_end.memory_info().rss - before < 20e6
    assert len(send(server, SMALL_WORKBOOK).json()["results"]) == 3


def test_grpc_and_forms_have_the_same_limit(server):
    data = uploads.wide_values(300_000)
    with pytest.raises(Refused, match=r"too_large.*160 MiB"), as_refusal():
        server.stub.Classify(pb.ClassifyRequest(csv=data))
    files = [("file", SMALL_WORKBOOK), ("file", data)]
    assert "160 MiB" in server.http.post("/classify", files=files).text


def test_a_parquet_file_of_long_texts_is_read_up_to_its_limit(server):
    notes = pyarrow.array(f"{row} {'word ' * 4000}" for row in range(2500))  # 50 MB
    assert len(send(server, uploads.parquet_file(2500, note=notes)).json()["results"]) == 2500


def test_a_picture_past_the_memory_limit_fails_in_its_own_place(server):
    files = [("file", picture(8000, "WEBP", method=0)), ("file", picture(300))]
    first, second = server.http.post("/classify?on_error=skip", files=files).json()["results"]
    assert "the limit of 850 MiB of memory" in first["error"]["message"]
    assert second == send(server, picture(300)).json()["results"][0]


@pytest.mark.parametrize(
    ("kind", "options"), [("JPEG", {"progressive": True}), ("WEBP", {"method": 0})]
)
def test_a_photograph_of_50_megapixels_is_read(server, kind, options):
    [large] = send(server, picture(7100, kind, **options)).json()["results"]
    [small] = send(server, picture(300, kind, **options)).json()["results"]
    assert large["score"] == pytest.approx(small["score"], abs=0.01)


@pytest.mark.parametrize("side", [8, 256, 257])
def test_an_icon_gets_the_result_that_the_sandbox_gives(server, side):
    icon, bitmap = (send(server, picture(side, kind)).json() for kind in ("PNG", "BMP"))
    assert icon["results"] == bitmap["results"]


def test_the_time_limit_is_named(server, pool):
    reply = pool.submit(send, server, large_and_endless())
    long_jobs(server, "picture")[0].send_signal(signal.SIGPROF)  # as its timer does
    assert reply.result().status_code == 413
    assert "the limit of 120 s of CPU time" in reply.result().text


def test_the_work_ends_when_the_client_leaves(server):
    data = large_and_endless()
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as link:
        link.sendall(b"POST /classify HTTP/1.1\r\ncontent-length: %d\r\n\r\n%b" % (len(data), data))
        [job] = long_jobs(server, "picture")
    wait_until(lambda: has_ended(job), 20)
    call = server.stub.Classify.future(pb.ClassifyRequest(images=[data]))
    [job] = long_jobs(server, "picture")
    call.cancel()
    wait_until(lambda: has_ended(job), 20)


def test_the_work_ends_at_the_deadline(server):
    data = large_and_endless()
    assert send(server, data, "timeout=0.5").status_code == 504
    wait_for_idle_readers(server)
    with pytest.raises(grpc.RpcError, match="DEADLINE_EXCEEDED"):
        server.stub.Classify(pb.ClassifyRequest(images=[data]), timeout=0.5)
    wait_for_idle_readers(server)


def test_two_bad_uploads_hold_up_neither_small_nor_large_tables(server):
    request = pb.ClassifyRequest(csv=uploads.empty_rows(5_000_000))
    calls, jobs = [], []
    for _ in range(2):
        calls.append(server.stub.Classify.future(request))
        jobs += long_jobs(server, "table", other_than=jobs)
        jobs[-1].suspend()
    assert len(send(server, SMALL_WORKBOOK).json()["results"]) == 3
    assert len(send(server, uploads.workbook(4000)).json()["results"]) == 4000
    assert all(call.cancel() for call in calls)
    wait_until(lambda: all(map(has_ended, jobs)), 20)


def test_long_jobs_are_few_and_ordinary_pictures_pass_them(server):
    request = pb.ClassifyRequest(images=[large_and_endless()])
    calls = [server.stub.Classify.future(request) for _ in range(5)]
    wait_until(lambda: server.metric("requests_waiting", model="pictures") == 5)
    assert send(server, picture(300)).status_code == 200
    long_jobs(server, "picture", count=1)
    assert len(readers(server, "picture")) <= 3
    assert all(call.cancel() for call in calls)
    wait_for_idle_readers(server)


@pytest.mark.parametrize("victim", [lambda job: job, psutil.Process.parent], ids=["job", "parent"])
def test_a_table_resumes_after_a_kill_between_its_parts(server, pool, victim):
    # So many rows that counting them outlasts the brief try, even on a fast processor.
    data, query = uploads.parquet_file(15_000), "logits=true&top_k=0"
    expected = send(server, data, query).json()
    server.worker.suspend()  # so that the reader has given one part, and waits with the next
    try:
        reply = pool.submit(send, server, data, query)
        wait_until(lambda: server.metric("requests_waiting", model="digits"))
        wait_for_idle_readers(server, "table")
        for process in {victim(reader) for reader in readers(server, "table")}:
            process.kill()
    finally:
        server.worker.resume()
    assert reply.result().json() == expected


@pytest.mark.slow
def test_a_stopped_reader_is_replaced(server):
    call = server.stub.Classify.future(pb.ClassifyRequest(images=[large_and_endless()]))
    [job] = long_jobs(server, "picture")
    job.suspend()
    wait_until(lambda: has_ended(job), 60)
    long_jobs(server, "picture", other_than=[job])
    assert call.cancel()
    wait_for_idle_readers(server)


def test_idle_readers_may_be_killed(server):
    expected = send(server, picture(300)).json()
    for reader in readers(server, "picture"):
        reader.kill()
    assert send(server, picture(300)).json() == expected


def test_a_reader_that_is_killed_again_and_again_is_an_error(server, pool):
    reply, killed = pool.submit(send, server, large_and_endless()), []
    for _ in range(3):
        killed += long_jobs(server, "picture", other_than=killed)
        killed[-1].kill()
    assert reply.result().status_code == 500
    assert "status -9" in server.log


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_no_reader_outlives_the_server(models, number):
    with serving(*models, "--grace-seconds", 0.1) as server:
        call = server.stub.Classify.future(pb.ClassifyRequest(images=[large_and_endless()]))
        [job] = long_jobs(server, "picture")
        launcher = job.parent()
        server.process.send_signal(number)
        assert server.process.wait(30) == (0 if number == signal.SIGTERM else -number)
        wait_until(lambda: has_ended(job) and has_ended(launcher), 20)
        assert call.exception()


def test_the_library_reads_workbooks_in_a_script_that_forks(tmp_path):
    for rows in (2, 3):
        (tmp_path / f"{rows}.xlsx").write_bytes(uploads.workbook(rows))
    script = """
import os, pathlib
from pipit_server import Classifier
model = Classifier("digits", device="cpu", threads=1)
def count(rows):
    return len(model.classify(pathlib.Path(f"{rows}.xlsx")))
assert count(2) == 2
rows = 2 if (child := os.fork()) else 3
assert [count(rows) for _ in range(20)] == [rows] * 20
assert not child or os.waitpid(child, 0)[1] == 0
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=200)
