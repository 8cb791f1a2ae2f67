import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.operations.support import ADMIN, ALICE, BOB, SLOW_SECONDS, use_key
from tests.support.servers import serving


@pytest.fixture
def pool():
    threads = ThreadPoolExecutor(32)
    yield threads
    threads.shutdown(wait=False)


@pytest.fixture(scope="package")
def switches(tmp_path_factory):
    return tmp_path_factory.mktemp("switches")


@pytest.fixture(scope="package")
def with_faults(switches):
    """The environment of a server whose worker has the faults of faulty_worker/."""
    paths = [str(Path(__file__).with_name("faulty_worker")), os.environ.get("PYTHONPATH")]
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "FAULT_SWITCHES": str(switches),
        "HF_HUB_OFFLINE": "1",
    }


@pytest.fixture
def brake(switches):
    """Inside this, a step takes so long that no long reply can finish."""

    @contextlib.contextmanager
    def braked():
        (switches / "brake").touch()
        try:
            yield
        finally:
            (switches / "brake").unlink()

    return braked


@pytest.fixture(scope="package")
def shared_keyed_server(tiny_folder, tmp_path_factory, with_faults):
    keys = tmp_path_factory.mktemp("keys") / "keys"
    keys.write_text(f"# Bob\n\n{BOB}\n")
    cnn = Path(__file__).parents[1] / "model/classifiers/data/version-1/cnn"
    with serving(
        *(f"tiny={tiny_folder}", "digits", cnn, "--threads", 1, "--log-requests"),
        *("--max-running", 2, "--max-waiting", 18, "--slow-client-seconds", SLOW_SECONDS),
        *("--api-key-file", keys, "--admin-key", ADMIN, "--cors-origin", "https://app.example"),
        *("--speculation", "off"),  # so that a reply's length says how long it runs
        environment=with_faults | {"PIPIT_API_KEY": ALICE},
    ) as server:
        use_key(server, ALICE)
        yield server


@pytest.fixture
def keyed(shared_keyed_server):
    """Serves `tiny`, `digits` and `cnn`, and is called with Alice's key."""
    server, start = shared_keyed_server, len(shared_keyed_server.log)
    yield server
    server.wait_until_idle()
    assert server.metric("engine_restarts_total") == 0
    assert "Traceback" not in server.log[start:]
