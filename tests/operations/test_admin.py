"""Loading, replacing and unloading models under load."""

import shutil

import grpc
import pytest

from pipit_proto.v1 import admin_pb2, admin_pb2_grpc
from tests.operations.support import ADMIN, ALICE, LONG, bearer, wait_for_requests
from tests.support.servers import TRANSPORTS, Refused, as_refusal, wait_until
from tests.support.tiny_models import save_tiny_model


def load(server, name, key=ADMIN, **body):
    return server.http.put(f"/admin/models/{name}", json=body, headers=bearer(key))


def unload(server, name, key=ADMIN):
    return server.http.delete(f"/admin/models/{name}", headers=bearer(key))


def names(server):
    return [model["name"] for model in server.http.get("/info").json()["models"]]


@pytest.mark.slow
def test_replacing_and_unloading_drop_no_request(keyed, tiny_folder, tmp_path, brake, pool):
    save_tiny_model(tmp_path, seed=1, vocab_size=50257, n_positions=1024, eos_token_id=50256)
    shutil.copy(tiny_folder / "tokenizer.json", tmp_path)
    request = LONG | {"model": "live", "seed": 1}
    old = load(keyed, "live", source=str(tiny_folder), max_running=4).json()
    assert old == keyed.http.get("/info").json()["models"][-1]
    assert (old["max_running"], old["max_waiting"]) == (4, 18)
    with brake():
        on_old = [pool.submit(keyed.generate, way, **request) for way in TRANSPORTS]
        wait_for_requests(keyed, 4)
        new = load(keyed, "live", source=str(tmp_path)).json()
        on_new = pool.submit(keyed.generate, "sse", **request)
        wait_for_requests(keyed, 5)
        assert unload(keyed, "live").json() == new
        with pytest.raises(Refused, match="404"):
            keyed.generate(**request)
        assert not any(call.done() for call in [*on_old, on_new])
    expected = keyed.generate(**request | {"model": "tiny"})["token_ids"]
    for reply in (call.result() for call in on_old):
        assert (reply["model_version"], reply["token_ids"]) == (old["version"], expected)
    assert on_new.result()["model_version"] == new["version"] != old["version"]
    assert on_new.result()["token_ids"] != expected
    gauge = ("pipit_requests_running", {"model": "live"})
    wait_until(lambda: gauge not in [(s.name, s.labels) for s in keyed.samples()])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"source": "/no/such/folder"}, "does not exist"),
        ({"source": "digits", "dtype": "int4"}, "four bits would change"),  # fails in the worker
        ({"source": "digits", "max_running": 0}, "`max_running` must be"),
        ({"source": "digits", "port": 1}, "unknown key `port`"),
        ({"source": "/a\0b"}, "`source` must be"),
        ({}, "`source` must be"),
    ],
)
def test_a_failed_load_leaves_the_old_model_serving(keyed, body, cause):
    response = load(keyed, "tiny", **body)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]
    assert keyed.generate(prompt="a", max_tokens=1)["model"] == "tiny"


@pytest.mark.slow
def test_over_grpc(keyed):
    stub, metadata = admin_pb2_grpc.AdminStub(keyed.channel), list(bearer(ADMIN).items())
    request = admin_pb2.LoadModelRequest(name="more", source="digits", options='{"max_waiting": 7}')
    with pytest.raises(Refused, match="forbidden") as raised, as_refusal():
        stub.LoadModel(request, metadata=list(bearer(ALICE).items()))
    assert raised.value.status == grpc.StatusCode.PERMISSION_DENIED
    assert stub.LoadModel(request, metadata=metadata).model.max_waiting == 7
    assert keyed.post("/classify", {"model": "more", "features": [0] * 64})["model"] == "more"
    stub.UnloadModel(admin_pb2.UnloadModelRequest(name="more"), metadata=metadata)
    assert names(keyed) == ["tiny", "digits", "cnn"]


def test_only_the_admin_key_may_and_names_are_checked(keyed):
    assert load(keyed, "more", ALICE, source="digits").status_code == 403
    assert unload(keyed, "tiny", ALICE).status_code == 403
    assert load(keyed, "a%0Ab", source="digits").status_code == 400
    assert unload(keyed, "absent").status_code == 404
    assert names(keyed) == ["tiny", "digits", "cnn"]
