"""All models of a server together stay within its memory."""

import pytest

from pipit_client import Client, InvalidRequest
from tests.support.producers import save_adapter, tiny_tokenizer
from tests.support.servers import serving
from tests.support.tiny_models import save_tiny_model

MIB = 1 << 20
LAYERS, WIDTH, CONTEXT = 8, 64, 16384


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """One whole context of any of them takes 32 MiB."""
    folders = [tmp_path_factory.mktemp("long") for _ in range(4)]
    for number, folder in enumerate(folders):
        sizes = {"n_layer": LAYERS, "n_embd": WIDTH, "n_head": 1, "n_positions": CONTEXT + number}
        save_tiny_model(folder, **sizes)
        tiny_tokenizer().save_pretrained(folder)
    return folders


def test_pools_share_the_memory_and_keep_their_sizes_after_a_crash(folders, tmp_path):
    flags = "--threads", 1, "--memory-gib", 64 / 1024, "--admin-key", "admin"
    with serving(*folders[:3], *flags) as server, Client(server.url, api_key="admin") as admin:
        models = server.http.get("/info").json()["models"]
        pools = sum(model["kv_cache_tokens"] for model in models) * LAYERS * WIDTH * 2 * 2
        weights = sum(model["parameters"] for model in models) * 3 // 2
        claimed = server.metric("memory_claimed_bytes")
        assert 32 * MIB < pools + weights < claimed <= server.metric("memory_capacity_bytes")
        assert server.metric("memory_capacity_bytes") == 64 * MIB
        assert f"capped from {CONTEXT} to the {models[0]['context_length']}" in server.log

        server.worker.kill()
        for model in models:
            server.generate(model=model["name"], prompt="a", max_tokens=1)

        with pytest.raises(InvalidRequest, match=r"it needs [\d.]+ MiB, .* may take 64.0 MiB"):
            admin.load_model("fourth", str(folders[3]))
        admin.unload_model(models[1]["name"])
        admin.unload_model(models[2]["name"])
        claimed = server.metric("memory_claimed_bytes")

        save_adapter(tmp_path, folders[0])
        admin.load_model("adapter", str(tmp_path))
        assert 0 < server.metric("memory_claimed_bytes") - claimed < 5 * MIB
        admin.load_model("fourth", str(folders[3]))
