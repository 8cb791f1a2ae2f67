import contextlib
import shutil

import pytest

from tests.ray_serve.cluster import CONTEXT, replica_count, running_cluster
from tests.support.servers import wait_until


@pytest.fixture(scope="session")
def cluster(tmp_path_factory, gpt2_folder):
    from tests.support.tiny_models import save_tiny_model

    folder = tmp_path_factory.mktemp("long")
    save_tiny_model(folder, vocab_size=50257, n_positions=CONTEXT, eos_token_id=50256)
    shutil.copy(gpt2_folder / "tokenizer.json", folder)
    with running_cluster(folder) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def sessions(cluster):
    """A session id for each of two replicas. The second is there only if Serve scales up."""
    assert replica_count() == 1
    with contextlib.ExitStack() as streams:
        for _ in range(16):  # fewer than `target_ongoing_requests`, so only their slowness counts
            streams.enter_context(cluster.endless_stream())
        wait_until(lambda: replica_count() == 2)
    return cluster.wait_for_sessions(2)
