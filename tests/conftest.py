import os
import tempfile

import pytest
from hypothesis import HealthCheck, settings

from pipit_model.checkpoint.source import locate
from pipit_server.kinds import checkpoint_type
from tests.support.encoder_cases import REAL_ENCODERS
from tests.support.servers import serving
from tests.support.tiny_decoder import save_tiny_decoder
from tests.support.tool_models import save_agent, save_babbler

_WEIGHT_CACHE = tempfile.TemporaryDirectory(prefix="pipit-tests-")  # and never the user's own
os.environ["PIPIT_CACHE_DIR"] = _WEIGHT_CACHE.name
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false"}
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # the tests' children only ever exec

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def gpt2_folder():
    return locate("openai-community/gpt2", checkpoint_type)


@pytest.fixture(scope="session")
def smollm_folder():
    return locate("HuggingFaceTB/SmolLM2-135M-Instruct", checkpoint_type)


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory, gpt2_folder):
    folder = tmp_path_factory.mktemp("tiny")
    save_tiny_decoder(folder, gpt2_folder)
    return folder


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory, gpt2_folder, smollm_folder, tiny_folder):
    from tests.support.scripted_model import save_scripted_model

    scripted = tmp_path_factory.mktemp("scripted")
    save_scripted_model(scripted, gpt2_folder)
    with serving(
        "openai-community/gpt2",
        "smol=HuggingFaceTB/SmolLM2-135M-Instruct",
        f"tiny={tiny_folder}",
        f"scripted={scripted}",
        "microsoft/resnet-50",
        "digits",
    ) as server:
        server.usual_reply = _usual_reply(server)
        yield server


@pytest.fixture
def server(shared_server):
    """Serves `gpt2`, `smol`, `tiny`, `scripted`, `resnet-50` and `digits`.

    Whatever a test sends must leave no trace.
    """
    yield shared_server
    shared_server.wait_until_idle()
    assert _usual_reply(shared_server) == shared_server.usual_reply
    assert shared_server.metric("engine_restarts_total") == 0
    assert "Traceback" not in shared_server.log


@pytest.fixture(scope="session")
def shared_encoders(tiny_folder):
    models = (f"{name}={source}" for name, source in REAL_ENCODERS.items())
    with serving(*models, f"tiny={tiny_folder}", "digits", "--admin-key", "admin") as server:
        yield server


@pytest.fixture
def encoders(shared_encoders):
    """Serves `minilm`, `marco`, `sst`, `tiny` and `digits`."""
    start = len(shared_encoders.log)
    yield shared_encoders
    shared_encoders.wait_until_idle()
    assert "Traceback" not in shared_encoders.log[start:]


@pytest.fixture(scope="session")
def shared_agents(tmp_path_factory, gpt2_folder):
    folder = tmp_path_factory.mktemp("agents")
    save_agent(folder / "agent", gpt2_folder)
    save_babbler(folder / "babbler", gpt2_folder, "built-in")
    flags = "--api-key", "key", "--kv-cache-tokens", 1024, "--threads", 1
    with serving(folder / "agent", folder / "babbler", *flags) as server:
        server.http.headers["authorization"] = "Bearer key"
        yield server


@pytest.fixture
def agents(shared_agents):
    """Serves `agent` and `babbler`, behind the key `key`, and with a small KV cache."""
    start = len(shared_agents.log)
    yield shared_agents
    shared_agents.wait_until_idle()
    assert "Traceback" not in shared_agents.log[start:]


def _usual_reply(server):
    return server.generate(model="tiny", prompt="Is all well?", max_tokens=4, seed=1)["token_ids"]
