"""Who gets which step, on a network that pauses a set number of times."""

import numpy as np
import pytest

from pipit_server.engine.batch import engine as batch_engine
from pipit_server.engine.batch.messages import BatchRequest

ROOM = 64


class Doubler:
    """An item is its own weight."""

    def __init__(self):
        self.batches = []

    def weigh(self, items):
        return [0, *items[:, 0].cumsum().tolist()]

    def run(self, parts):
        self.batches.append(items := np.concatenate(parts))
        yield from [None] * int(items.sum() // 4)
        return 2 * items


@pytest.fixture
def network():
    return Doubler()


@pytest.fixture
def engine(network, monkeypatch):
    monkeypatch.setattr(batch_engine, "_STEP_SECONDS", 0)
    return batch_engine.BatchEngine(network, 8, ROOM)


def add(engine, number, weights):
    engine.add(BatchRequest(number, np.array(weights)[:, None]))


def finish(engine):
    results = []
    while engine.has_work:
        results += reports[0].results if (reports := engine.step()) else []
    return {number: values[:, 0].tolist() for number, values in results}


def test_a_batch_is_bounded_by_its_room_or_by_one_item(engine, network):
    weights = [[30, 30, 30, 100, 5], [1] * 200, [3], [64, 64]]
    for number, own in enumerate(weights):
        add(engine, number, own)
    assert finish(engine) == {n: [2 * weight for weight in own] for n, own in enumerate(weights)}
    assert all(batch.sum() <= ROOM or len(batch) == 1 for batch in network.batches)


def test_a_query_passes_a_batch_that_is_under_way_and_all_that_wait(engine):
    for number in range(50):
        add(engine, number, [400] * 20)
    engine.step()
    add(engine, 99, [3])
    assert [number for number, _ in engine.step()[0].results] == [99]


def test_a_batch_stops_when_all_its_requests_have_gone(engine):
    for number in range(3):
        add(engine, number, [30])
    engine.step()
    engine.abort(0)
    assert engine.step() == {}
    engine.abort(1)
    assert engine.step()[0].started == [2]
    assert finish(engine) == {2: [60]}
