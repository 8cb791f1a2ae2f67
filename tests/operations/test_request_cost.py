"""A request's memory is bounded, its work ends with it, and it waits in the right queue.

benchmarks/request_cost has the whole sweep, with times.
"""

import sys
import time

import psutil
import pytest
import torch

from benchmarks.request_cost.cases import CASES, measurements
from benchmarks.request_cost.models import save_models
from benchmarks.request_cost.subject import Subject
from pipit_model import export_classifier
from tests.operations.support import BOB, as_caller, wait_for_requests
from tests.support.servers import Refused, serving, wait_until


@pytest.fixture(scope="module")
def subject(tmp_path_factory):
    with Subject(save_models(tmp_path_factory.mktemp("models"))) as subject:
        yield subject


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(
    ("name", "size", "verdict", "most_mb"),
    [
        ("grpc-rows-empty", 3_000_000, "refused", 60),
        ("prompt-digits", 2_000_000, "refused", 60),
        ("csv-one-column", 1_600_000, "refused", 60),
        ("pieces-emoji", 100_000, "served", 60),
        ("pieces-emoji", 1_000_000, "refused", 120),
        ("echo-logprobs", 12, "served", 60),
        ("rows-many-labels", 15_000, "served", 60),
        ("grpc-v2-scores", 100_000, "refused", 60),
        ("v2-mixed", 10_000, "refused", 60),
        ("rows-empty", 11_000_000, "refused", 150),
        ("pictures", 256, "served", 200),
        ("png-rgba", 8000, "served", 256 + 100),
        ("webp", 7100, "served", 850),  # Pillow takes 16 bytes a pixel to decode it
        ("avif", 8000, "served", 576 + 100),  # and 9 for this
        ("jpeg-progressive", 8000, "served", 256 + 200),
        ("xlsx-empty-cells", 15_000_000, "refused", 200),
        ("grpc-parquet", 300_000, "refused", 200),
    ],
)
def test_memory(subject, name, size, verdict, most_mb):
    [case] = (case for case in CASES if case.name == name)
    cost = subject.measure(case.make(size))
    assert cost.verdict == verdict
    assert cost.peak_mb - cost.kept_mb < most_mb


@pytest.mark.slow
def test_work_ends_with_its_request(keyed, pool):
    front_end, table = psutil.Process(keyed.process.pid), measurements(15_000)

    def cpu_seconds():
        return sum(front_end.cpu_times()[:2])

    def is_idle():
        before = cpu_seconds()
        time.sleep(0.3)
        return cpu_seconds() - before < 0.03

    def send(query):
        return keyed.http.post(f"/classify?model=digits&{query}", content=table).status_code

    start = cpu_seconds()
    assert send("top_k=1") == 200
    one_table = cpu_seconds() - start
    assert list(pool.map(send, ["timeout=0.1"] * 6)) == [504] * 6
    start = cpu_seconds()
    wait_until(is_idle)
    assert cpu_seconds() - start < one_table / 2


@pytest.mark.slow
def test_a_timeout_covers_tokenizing(keyed):
    """If it were tokenized first, this prompt would be refused for its `max_tokens`."""
    with pytest.raises(Refused, match="deadline_exceeded"):
        keyed.generate(prompt="a b " * 500_000, truncate=True, max_tokens=2000, timeout=0.01)


@pytest.mark.slow
def test_a_long_text_needs_a_place_to_be_tokenized(keyed, pool, brake):
    long = {"prompt": "a " * 5000}
    with brake():
        flood = pool.submit(keyed.post, "/generate", {"prompts": ["a"] * 16, "max_tokens": 40})
        wait_for_requests(keyed, 16)
        with pytest.raises(Refused, match="429"):
            keyed.post("/tokenize", long)
        assert keyed.post("/tokenize", {"prompt": "a"})["count"] == 1
        assert as_caller(keyed, BOB).post("/tokenize", long)["count"] == 5001
    assert len(flood.result()["results"]) == 16


@pytest.mark.slow
def test_rows_without_a_model_wait_only_in_the_queue_of_the_one_that_answers(tmp_path, pool):
    for name, width in (("pair", 2), ("triple", 3)):
        export_classifier(torch.nn.Linear(width, 2), tmp_path / name, labels="ab")
    limits = ("--max-running", 1, "--max-waiting", 0)
    with serving(tmp_path / "pair", tmp_path / "triple", *limits) as server:
        server.worker.suspend()
        calls = []
        try:
            for name, row in (("pair", [1, 2]), ("triple", [1, 2, 3])):
                calls.append(pool.submit(server.post, "/classify", {"features": row}))
                wait_until(
                    lambda name=name: (
                        calls[-1].done() or server.metric("requests_waiting", model=name)
                    )
                )
        finally:
            server.worker.resume()
        assert [call.result()["model"] for call in calls] == ["pair", "triple"]


def test_a_missing_key_is_a_string_for_tritonclient(keyed):
    response = keyed.http.get("/v2/models/digits", headers={"authorization": "Bearer wrong"})
    assert response.json() == {
        "error": "the API key is not valid: send `Authorization: Bearer KEY`"
    }
