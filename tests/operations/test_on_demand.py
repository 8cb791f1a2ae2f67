"""Models that are loaded by their requests, and unloaded for time or for room."""

import json
import random
import re
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest

from pipit_client import Client
from pipit_proto.v1 import inference_pb2 as pb
from pipit_server.cli.main import main
from tests.operations.test_two_of_a_kind import CNN, REQUESTS, answering
from tests.support.mock_hub import MockHub
from tests.support.producers import save_adapter, tiny_tokenizer
from tests.support.servers import PIPIT, TRANSPORTS, Refused, clean_environment, serving, wait_until
from tests.support.tiny_encoders import save_tiny_encoder
from tests.support.tiny_models import save_tiny_model
from tests.support.tool_models import save_babbler

DOZEN = [f"birds/m{number}" for number in range(12)]
ASKED = {"prompt": "the pipit", "max_tokens": 24, "seed": 1, "logprobs": 1, "ignore_eos": True}
SMALL = "--threads", 1, "--max-running", 8, "--on-demand"


def put_in_cache(cache, repo, folder, commit="a"):
    """As a download leaves it."""
    root = cache / "--".join(["models", *repo.split("/")])
    shutil.copytree(folder, root / "snapshots" / commit)
    (root / "refs").mkdir(exist_ok=True)
    (root / "refs/main").write_text(commit)
    return root / "snapshots" / commit


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Models of one size, whose replies differ."""
    folders = [tmp_path_factory.mktemp("bird") for _ in DOZEN]
    for number, folder in enumerate(folders):
        save_tiny_model(folder, n_positions=256, layer_norm_epsilon=0.01 * (number + 1))
        tiny_tokenizer().save_pretrained(folder)
    return folders


@pytest.fixture
def hub(tmp_path, folders):
    """Its cache has the dozen, and nothing may ask it for more."""
    with MockHub(tmp_path) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        for repo, folder in zip(DOZEN, folders, strict=True):
            put_in_cache(hub.cache, repo, folder)
        yield hub
        hub.shutdown()
    assert hub.requests == []


@pytest.fixture(scope="module")
def one_model_gib(folders):
    with serving(folders[0], "--threads", 1, "--max-running", 8) as server:
        return server.metric("memory_claimed_bytes") / 2**30


def loaded(server):
    return [model["name"] for model in server.http.get("/info").json()["models"] if model["loaded"]]


def loads(server, **labels):
    return server.metric("model_load_duration_seconds_count", **labels)


def bits(server, model, transport="rest"):
    reply = server.generate(transport, **ASKED, model=model)
    return reply["token_ids"], [pytest.approx(t["logprob"], rel=1e-7) for t in reply["logprobs"]]


def refusal(server, model):
    with pytest.raises(Refused) as refused:
        bits(server, model)
    return refused.value


def test_requests_share_one_load_and_an_idle_model_leaves(hub, folders):
    flags = f"stays={folders[0]}", *SMALL, "--idle-seconds", 1
    with serving(*flags, environment=hub.environment) as server, ThreadPoolExecutor(8) as pool:
        listed = server.http.get("/v1/models").json()["data"]
        assert [card["id"] for card in listed] == ["stays", *sorted(DOZEN)]
        assert server.http.get("/v1/models/m1").json()["max_model_len"] == 256
        assert server.http.post("/embed", json={"inputs": "a", "model": "m1"}).status_code == 422
        assert loaded(server) == ["stays"]
        before = server.metric("memory_claimed_bytes")

        first, *others = pool.map(lambda way: bits(server, "m1", way), 2 * TRANSPORTS)
        assert [reply[0] for reply in others] == [first[0]] * 7
        assert loads(server, model="birds/m1") == 1
        assert server.generate(**ASKED)["model"] == "stays"
        assert server.http.get("/tokenizer_info").status_code == 400

        wait_until(lambda: loaded(server) == ["stays"])
        assert server.metric("memory_claimed_bytes") == before
        assert bits(server, "birds/m1") == first != bits(server, "stays")
        assert loads(server, model="birds/m1") == 2


def test_a_timeout_ends_the_wait_for_a_load_which_goes_on_for_others(hub):
    with serving(*SMALL, environment=hub.environment) as server, ThreadPoolExecutor(1) as pool:
        server.worker.suspend()
        try:
            patient = pool.submit(bits, server, "m1")
            for transport in TRANSPORTS:
                with pytest.raises(Refused, match=r"`timeout` of 0\.05 s"):
                    server.generate(transport, **ASKED, model="m1", timeout=0.05)
            assert not patient.done()
        finally:
            server.worker.resume()
        assert patient.result() == bits(server, "m1")
        assert loads(server) == 1


@pytest.mark.slow
def test_no_request_downloads_or_names_a_path(hub, folders, tmp_path):
    hub.publish("birds/remote", folders[0])
    (put_in_cache(hub.cache, "birds/partial", folders[0]) / "model.safetensors").unlink()
    save_adapter(tmp_path / "lora", folders[0], base_name="birds/remote")
    put_in_cache(hub.cache, "birds/orphan", tmp_path / "lora")
    config = tmp_path / "pipit.toml"
    config.write_text(
        f"[models.mine]\nsource = {json.dumps(str(folders[0]))}\n"
        "[models.far]\nsource = 'birds/remote'\n[models.m2]\ncontext_length = 100\n"
    )
    with serving(*SMALL, "--config", config, environment=hub.environment) as server:
        assert (loaded(server), server.http.get("/ready").status_code) == ([], 200)
        for name in ("birds/remote", "far", "partial", "orphan", str(folders[0]), "birds/m1@b"):
            assert refusal(server, name).status == 404, name
        assert "set `model`" in refusal(server, None).message
        assert bits(server, "mine") == bits(server, "m0")
        assert server.post("/tokenize", {"prompt": "a", "model": "m2"})["max_model_len"] == 100
    environment = clean_environment(**hub.environment)
    listed = subprocess.check_output([*PIPIT, "list"], env=environment, text=True)
    assert all(f"{repo} " in listed for repo in DOZEN) and listed.count(" decoder ") == 12
    assert "partial cannot be served: the cache lacks its weights: run `pipit pull" in listed
    assert "orphan cannot be served" in listed


def test_list_advises_a_pull_only_where_it_could_help(hub, folders):
    def without_weights(repo, **changes):
        snapshot = put_in_cache(hub.cache, repo, folders[0])
        (snapshot / "model.safetensors").unlink()
        config = json.loads((snapshot / "config.json").read_text())
        (snapshot / "config.json").write_text(json.dumps(config | changes))
        return snapshot

    without_weights("odd/partial")
    without_weights("odd/family", model_type="t5")
    without_weights("odd/packed", quantization_config={"bits": 4})
    (gguf := without_weights("odd/llama-cpp") / "config.json").rename(gguf.with_suffix(".gguf"))
    absent = without_weights("odd/pickled").parents[1] / ".no_exist/a"
    absent.mkdir(parents=True)
    for name in ("model.safetensors", "model.safetensors.index.json", "adapter_config.json"):
        (absent / name).touch()  # as transformers notes them
    environment = clean_environment(**hub.environment)
    listed = subprocess.check_output([*PIPIT, "list"], env=environment, text=True)
    causes = dict(re.findall(r"odd/(\S+) cannot be served: (.*)", listed))
    assert [name for name, cause in causes.items() if "pipit pull" in cause] == ["partial"]
    assert "`model_type` is 't5'" in causes["family"]
    assert "`quantization_config`" in causes["packed"]
    assert "is in GGUF" in causes["llama-cpp"]
    assert "reads safetensors only" in causes["pickled"]


def test_a_name_keeps_its_model_whatever_is_downloaded_later(hub, folders, capsys):
    with serving(*SMALL, "--idle-seconds", 0, environment=hub.environment) as server:
        first = bits(server, "m1")
        put_in_cache(hub.cache, "birds/m1", folders[2], commit="b")
        put_in_cache(hub.cache, "others/m1", folders[3])
        put_in_cache(hub.cache, "m3", folders[4])
        assert bits(server, "others/m1") == bits(server, "m3") != first
        assert refusal(server, "m1").status == 404
        assert bits(server, "birds/m1") == first

        weights = hub.cache / "models--birds--m3/snapshots/a/model.safetensors"
        weights.write_bytes(weights.read_bytes()[:-4] + b"\0\0\0\1")
        assert "files have changed" in refusal(server, "m3").message

        assert not main(["models", "--url", server.url])
        assert capsys.readouterr().out.count(" no ") == 13
        with Client(f"grpc://{server.grpc_address}") as client:
            assert {(m.on_demand, m.loaded) for m in client.models()} == {(True, False)}


def test_a_deleted_model_leaves_the_lists_once_it_is_unloaded(hub, folders):
    def listed():
        return {model["id"] for model in server.http.get("/v1/models").json()["data"]}

    with serving(*SMALL, environment=hub.environment) as server:
        bits(server, "m1")
        for name in ("m1", "m2"):
            shutil.rmtree(hub.cache / f"models--birds--{name}")
        assert set(DOZEN) - listed() == {"birds/m2"}
        server.post("/api/generate", {"model": "m1", "keep_alive": 0})
        assert set(DOZEN) - listed() == {"birds/m1", "birds/m2"}
        put_in_cache(hub.cache, "birds/m2", folders[2], commit="b")
        assert set(DOZEN) - listed() == {"birds/m1"}
        assert bits(server, "m2")


@pytest.mark.slow
def test_the_least_recently_used_makes_room(hub, folders, one_model_gib, tmp_path):
    save_tiny_model(tmp_path / "large", n_positions=256, n_embd=768, n_layer=4)
    tiny_tokenizer().save_pretrained(tmp_path / "large")
    put_in_cache(hub.cache, "birds/large", tmp_path / "large")
    flags = *SMALL, "--memory-gib", 3.5 * one_model_gib, "--admin-key", "admin"
    with serving(*flags, environment=hub.environment) as server:
        for name in ("m1", "m2", "m3", "m1", "m4"):
            bits(server, name)
        assert loaded(server) == ["birds/m1", "birds/m3", "birds/m4"]

        refused = refusal(server, "large")
        assert refused.status == 413 and refused.message.count("MiB") == 2
        assert len(loaded(server)) == 3

        with Client(server.url, api_key="admin") as admin:
            admin.load_model("stays", str(folders[0]))
            assert loaded(server) == ["stays", "birds/m1", "birds/m4"]
            admin.unload_model("m4")
        assert loaded(server) == ["stays", "birds/m1"]


@pytest.mark.slow
def test_a_failed_load_harms_no_other_and_is_tried_again(hub, one_model_gib):
    flags = *SMALL, "--memory-gib", 1.5 * one_model_gib
    with serving(*flags, environment=hub.environment) as server:
        bits(server, "m1")
        tokenizer = hub.cache / "models--birds--m2/snapshots/a/tokenizer.json"
        whole = tokenizer.read_bytes()
        tokenizer.write_text("{")
        assert [refusal(server, "m2").status for _ in range(3)] == [503] * 3
        assert (loaded(server), server.metric("failed_model_loads_total")) == (["birds/m1"], 1)
        tokenizer.write_bytes(whole)
        wait_until(lambda: server.http.post("/models/m2/generate", json=ASKED).is_success)


@pytest.mark.slow
def test_two_that_do_not_fit_together_take_turns(hub, one_model_gib):
    flags = *SMALL, "--memory-gib", 1.5 * one_model_gib
    with serving(*flags, environment=hub.environment) as server, ThreadPoolExecutor(2) as pool:
        replies = dict.fromkeys(("m1", "m2"), 0)

        def keep_asking(name):
            while min(server.log.count(f"Loaded birds/{other}") for other in replies) < 2:
                bits(server, name)
                replies[name] += 1

        list(pool.map(keep_asking, replies))
        assert len(loaded(server)) == 1
        assert min(replies.values()) > 2 * loads(server)


@pytest.mark.slow
def test_a_dozen_models_in_room_for_three_lose_nothing_when_the_worker_is_killed(
    hub, one_model_gib
):
    with serving(*SMALL, environment=hub.environment) as server:
        alone = {repo: bits(server, repo) for repo in DOZEN}
    assert len({str(reply) for reply in alone.values()}) == 12
    flags = *SMALL, "--memory-gib", 3.5 * one_model_gib
    with serving(*flags, environment=hub.environment) as server, ThreadPoolExecutor(32) as pool:
        is_over = threading.Event()

        def client(seed):
            choose, count = random.Random(seed).choice, 0
            while not is_over.is_set():
                repo, count = choose(DOZEN), count + 1
                assert bits(server, repo, choose(TRANSPORTS)) == alone[repo]
            return count

        def has_loaded(count):
            assert len(loaded(server)) <= 3
            return loads(server) >= count or any(each.done() for each in clients)

        clients = [pool.submit(client, seed) for seed in range(32)]
        try:
            for _ in range(4):
                wait_until(lambda count=loads(server) + 12: has_loaded(count))  # noqa: B008
                server.worker.kill()
        finally:
            is_over.set()
        asked = sum(each.result() for each in clients)
        assert server.metric("requests_total", endpoint="generate", outcome="ok") == asked
        assert loads(server) < asked
        wait_until(lambda: server.metric("engine_restarts_total") == 4)
        assert "Traceback" not in server.log


@pytest.mark.slow
def test_every_route_loads_its_model_or_stops_waiting_at_its_timeout(hub, tmp_path, gpt2_folder):
    save_babbler(tmp_path / "text", gpt2_folder, "built-in")
    save_tiny_encoder(tmp_path / "vectors")
    for name, labels in (("ranks", 1), ("labels", 2)):
        head = "AutoModelForSequenceClassification"
        save_tiny_encoder(tmp_path / name, head=head, num_labels=labels)
    sources = {name: str(tmp_path / name) for name in REQUESTS}
    sources |= {"rows": "digits", "pictures": str(CNN)}
    config = tmp_path / "pipit.toml"
    config.write_text("".join(f"[models.{n}]\nsource = '{s}'\n" for n, s in sources.items()))
    flags = *SMALL, "--config", config, "--idle-seconds", 0
    with serving(*flags, environment=hub.environment) as server:
        server.worker.suspend()  # so that no load can end
        try:
            for name, requests in REQUESTS.items():
                for path, body in requests:
                    is_tgis = name == "text" and "inputs" in body
                    if not (is_tgis or "token" in path or body.get("inputs") == "PICTURE"):
                        hasty = body | {"model": name, "timeout": 0.01}
                        assert answering(server, path, hasty) == 504, path
            for method, request in (
                (server.stub.Embed, pb.EmbedRequest(model="vectors", texts=["a"])),
                (server.stub.Rerank, pb.RerankRequest(model="ranks", query="a", texts=["b"])),
                (server.stub.Classify, pb.ClassifyRequest(model="rows", csv=b"1")),
            ):
                request.timeout = 0.01
                with pytest.raises(grpc.RpcError, match="within its `timeout`"):
                    method(request)
        finally:
            server.worker.resume()
        for name, requests in REQUESTS.items():
            for path, body in requests:
                assert answering(server, path, body | {"model": name}) == name, path
                assert answering(server, f"/models/{name}{path}", body) == name, path
                assert answering(server, path, body) in (400, 422), path
        tensor = {"name": "features", "shape": [1, 64], "datatype": "FP32", "data": [0] * 64}
        assert answering(server, "/v2/models/rows/infer", {"inputs": [tensor]}) == "rows"
        with Client(f"grpc://{server.grpc_address}") as client:
            assert client.embed("a", model="vectors").model == "vectors"
        assert loaded(server) == []


@pytest.mark.slow
def test_memory_goes_back_to_the_system(gpt2_folder):
    def resident():
        front_end = psutil.Process(server.process.pid)
        return sum(each.memory_info().rss for each in (front_end, *front_end.children(True)))

    with serving(*SMALL, "--admin-key", "admin") as server:
        before = resident()
        server.generate(model="gpt2", prompt="Hello", regex="[a-z]+", max_tokens=4)
        grown = resident() - before
        with Client(server.url, api_key="admin") as admin:
            admin.unload_model("gpt2")
        assert grown > 200 << 20
        wait_until(lambda: resident() - before < grown / 5, 20)
