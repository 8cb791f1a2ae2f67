"""Two replicas on a real Ray. The last test kills one."""

import json
import pkgutil
import time

import grpc
import httpx
import psutil
import pytest

from benchmarks.request_cost import uploads
from pipit_proto.kserve import open_inference_pb2, open_inference_pb2_grpc
from pipit_proto.v1 import inference_pb2 as pb
from tests.ray_serve.cluster import ENDLESS, metadata, total
from tests.support.servers import Refused, as_refusal, join, wait_until
from tests.surface.test_released_surface import RAY_PATHS

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:ray.*")

SEEDED = {"prompt": "Once upon a time", "max_tokens": 12, "temperature": 1, "seed": 7}


def workers():
    """By replica id, its worker process."""
    import ray

    names = {a["Pid"]: a["Name"] for a in ray._private.state.actors().values()}
    return {
        name.rpartition("#")[2]: child
        for pid, name in names.items()
        if name.startswith("SERVE_REPLICA") and pid and psutil.pid_exists(pid)
        for child in psutil.Process(pid).children()
        if "pipit_server.worker.main" in child.cmdline()
    }


def test_a_replica_reads_uploads_in_its_sandbox(cluster):
    def send(data):
        return cluster.http.post("/classify?model=digits", content=data)

    assert "the limit of 160 MiB" in send(uploads.wide_values(300_000)).text
    assert len(send(uploads.workbook(3)).json()["results"]) == 3


def test_both_replicas_take_traffic_that_has_no_session(cluster, sessions):
    replies = [cluster.http.post("/generate", json=SEEDED) for _ in range(40)]
    assert {reply.status_code for reply in replies} == {200}
    assert {reply.headers["x-pipit-replica"] for reply in replies} == sessions.keys()


def test_either_replica_gives_the_same_vectors_by_either_transport(cluster, sessions):
    texts, replies = [f"Text {number}" for number in range(50)], []
    for session in sessions.values():
        replies.append(cluster.post(session, "/embed", inputs=texts).json())
        reply = cluster.stub.Embed(pb.EmbedRequest(texts=texts), metadata=metadata(session))
        replies.append([list(embedding.values) for embedding in reply.embeddings])
    assert replies == [replies[0]] * 4 and len(replies[0]) == 50


def test_a_seed_gives_the_same_tokens_from_either_replica_by_every_transport(cluster, sessions):
    replies = []
    for replica, session in sessions.items():
        rest, sse = cluster.post(session, **SEEDED), cluster.post(session, **SEEDED, stream=True)
        events = [json.loads(line.removeprefix("data: ")) for line in sse.iter_lines() if line]
        unary, call = cluster.stub.Generate.with_call(
            pb.GenerateRequest(**SEEDED), metadata=metadata(session)
        )
        stream = cluster.stub.GenerateStream(
            pb.GenerateStreamRequest(**SEEDED), metadata=metadata(session)
        )
        streamed = [token for message in stream for token in message.token_ids]
        replies += [rest.json()["token_ids"], join(events)["token_ids"], unary.token_ids, streamed]
        heads = [rest.headers, sse.headers, *(dict(c.trailing_metadata()) for c in (call, stream))]
        assert [head["x-pipit-replica"] for head in heads] == [replica] * 4
    assert len(replies[0]) == 12
    assert [list(reply) for reply in replies] == [replies[0]] * 8
    assert cluster.post("any", **SEEDED | {"seed": 8}).json()["token_ids"] != replies[0]


def test_a_session_finds_its_prefix_in_one_replicas_cache(cluster, sessions):
    def cached(session):
        reply = cluster.post(session, prompt=list(range(1000, 1100)), max_tokens=1)
        return reply.json()["usage"]["cached_tokens"]

    first, second = sessions.values()
    assert cached(first) == 0
    assert all(cached(first) >= 64 for _ in range(8))
    assert cached(second) == 0


@pytest.mark.parametrize("how", ["sse", "rest", "grpc-stream", "grpc-deadline"])
def test_a_client_that_leaves_frees_its_place(cluster, sessions, how):
    session = next(iter(sessions.values()))
    wait_until(lambda: cluster.metric(session, "requests_running") == 0)
    before = cluster.metric(session, "requests_total", outcome="cancelled")
    if how == "sse":
        with cluster.endless_stream(session):
            pass
    elif how == "rest":
        with pytest.raises(httpx.ReadTimeout):
            headers = {"x-session-id": session}
            cluster.http.post("/generate", json=ENDLESS, headers=headers, timeout=2)
    elif how == "grpc-stream":
        request = pb.GenerateStreamRequest(**ENDLESS)
        stream = cluster.stub.GenerateStream(request, metadata=metadata(session))
        assert next(stream).token_ids
        stream.cancel()
    else:
        with pytest.raises(grpc.RpcError) as ended:
            cluster.stub.Generate(pb.GenerateRequest(**ENDLESS), 2, metadata(session))
        assert ended.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    wait_until(lambda: cluster.metric(session, "requests_total", outcome="cancelled") > before)
    wait_until(lambda: cluster.metric(session, "kv_cache_usage_ratio") == 0)


def test_classifiers_and_kserve_are_served(cluster):
    rest = cluster.post("any", "/classify", model="digits", features=[[0] * 64])
    assert rest.status_code == 200, rest.text
    kserve = open_inference_pb2_grpc.GRPCInferenceServiceStub(cluster.channel)
    assert kserve.ServerReady(open_inference_pb2.ServerReadyRequest()).ready  # needs no key
    request = open_inference_pb2.ModelMetadataRequest(name="digits")
    assert kserve.ModelMetadata(request, metadata=metadata("any")).name == "digits"


def test_keys_are_required(cluster):
    wrong = {"authorization": "Bearer wrong"}
    assert cluster.http.post("/generate", json=SEEDED, headers=wrong).status_code == 401
    with pytest.raises(Refused, match="UNAUTHENTICATED unauthenticated"), as_refusal():
        cluster.stub.Generate(pb.GenerateRequest(**SEEDED))
    with pytest.raises(grpc.RpcError) as refused:
        next(cluster.stub.GenerateStream(pb.GenerateStreamRequest(**SEEDED)))
    assert refused.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_bad_input_keeps_its_status_and_message(cluster):
    bad = SEEDED | {"model": "absent"}
    rest = cluster.post("any", **bad)
    assert rest.status_code == 404
    with pytest.raises(Refused) as unary, as_refusal():
        cluster.stub.Generate(pb.GenerateRequest(**bad), metadata=metadata("any"))
    with pytest.raises(grpc.RpcError) as stream:
        next(cluster.stub.GenerateStream(pb.GenerateStreamRequest(**bad), metadata=metadata("any")))
    assert unary.value.status == stream.value.code() == grpc.StatusCode.NOT_FOUND
    assert unary.value.message == stream.value.details() == rest.json()["error"]["message"]
    assert unary.value.param == "model"


def test_ray_exports_each_replicas_metrics(cluster, sessions):
    for session in sessions.values():
        cluster.post(session, **SEEDED)
    series = [
        ("generated_tokens_total", {"model": "tiny"}),
        ("requests_total", {"endpoint": "generate", "outcome": "ok"}),
        ("time_to_first_token_seconds_bucket", {"le": "+Inf"}),
    ]
    scraped = [
        cluster.metric(s, name, **labels) for s in sessions.values() for name, labels in series
    ]
    assert all(scraped)

    def exported():
        time.sleep(0.5)
        text = cluster.rays_metrics()
        return [
            total(text, f"ray_pipit_{name}", replica=replica, **labels)
            for replica in sessions
            for name, labels in series
        ]

    wait_until(lambda: exported() == scraped, 60)


def test_the_documented_entry_points_are_those_that_serve_runs(cluster):
    from ray.serve.context import _get_global_client

    details = _get_global_client().get_serve_details()
    [application] = details["applications"].values()
    [services] = details["grpc_options"]["grpc_servicer_functions"]
    scaling = application["deployments"]["Pipit"]["deployment_config"]["autoscaling_config"]
    build = application["deployed_app_config"]["import_path"]
    assert [build, services, scaling["policy"]["policy_function"]] == RAY_PATHS
    assert application["status"] == "RUNNING"
    assert all(callable(pkgutil.resolve_name(path)) for path in RAY_PATHS)


def test_a_replica_on_a_gpu_is_sent_two_of_its_batches(cluster):
    from ray.serve.context import _get_global_client

    [application] = _get_global_client().get_serve_details()["applications"].values()
    assert application["deployments"]["Pipit"]["deployment_config"]["max_ongoing_requests"] == 512


def test_each_replica_gets_a_gpu_of_its_own(sessions):
    devices = [workers()[replica].environ()["CUDA_VISIBLE_DEVICES"] for replica in sessions]
    assert sorted(devices) == ["0", "1"]


def test_service_goes_on_when_a_replica_is_killed(cluster, sessions):
    (victim, session), (survivor, _) = sessions.items()
    expected = cluster.post(session, **SEEDED).json()["token_ids"]
    worker = workers()[victim]
    replica = worker.parent()
    replica.kill()
    wait_until(lambda: not worker.is_running())

    replies = [cluster.post(session, **SEEDED) for _ in range(5)]
    assert [reply.json()["token_ids"] for reply in replies] == [expected] * 5
    assert replies[0].headers["x-pipit-replica"] == survivor
    reply = cluster.stub.Generate(pb.GenerateRequest(**SEEDED), metadata=metadata(session))
    assert reply.token_ids == expected
    assert victim not in cluster.wait_for_sessions(2)
