"""A grammar that computes for too long, and what is left of it when the worker dies."""

import pytest

from tests.operations.support import BOB, as_caller, has_ended
from tests.support.servers import Refused, serving, wait_until

pytestmark = pytest.mark.slow

# Each link is tried twice for each try of the one before it, which takes time and little memory.
_LINKS = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)}
SLOW = {"prompt": "a", "json_schema": {"$ref": "#/$defs/0", "$defs": _LINKS | {"40": False}}}


def test_another_key_is_served_while_one_runs_into_the_limit(keyed, pool):
    slow = pool.submit(keyed.generate, **SLOW)
    wait_until(lambda: any(launcher.children() for launcher in keyed.worker.children()))
    assert as_caller(keyed, BOB).generate(prompt="a", regex="b")["text"] == "b"
    assert not slow.done()
    with pytest.raises(Refused, match=r"400.*too complex.*the limit of (5 s|128 MiB)"):
        slow.result()


def test_no_grammars_process_outlives_the_server(tiny_folder, pool):
    with serving(tiny_folder) as server:
        pool.submit(server.generate, **SLOW)
        wait_until(lambda: len(server.worker.children(recursive=True)) == 2)
        processes = server.worker.children(recursive=True)
        processes[1].suspend()
        server.process.kill()
        wait_until(lambda: all(map(has_ended, processes)))


def test_a_frozen_process_is_replaced(tiny_folder, pool):
    with serving(tiny_folder, "--hang-seconds", 2) as server:
        reply = pool.submit(server.generate, **SLOW)
        wait_until(lambda: len(server.worker.children(recursive=True)) == 2)
        launcher, frozen = server.worker.children(recursive=True)
        frozen.suspend()
        wait_until(lambda: has_ended(frozen) and launcher.children())
        with pytest.raises(Refused, match=r"400.*too complex"):  # a busy one is left to its limit
            reply.result()
