"""The load that the time between tokens shows, on a clock of the test's."""

import pytest
from prometheus_client import Histogram

from pipit_server.saturation import InterTokenLoad


class Server:
    def __init__(self):
        self.now, self.gaps = 0, Histogram("gaps", "", ["model"], registry=None)
        self.load = InterTokenLoad(self.gaps, 0.03, lambda: self.now)

    def run(self, seconds, gap=1, **streams):
        for model, count in streams.items():
            for _ in range(round(count * seconds / gap)):
                self.gaps.labels(model).observe(gap)
        self.now += seconds
        return self.load.read()


@pytest.mark.parametrize(
    ("streams", "gap", "load"),
    [
        ({}, 1, 0),
        ({"small": 12}, 0.015, 0.5),
        ({"small": 48}, 0.06, 2),  # the same 800 tokens a second
        ({"small": 24, "other": 24}, 0.06, 2),
        ({"large": 1}, 0.3, 1 / 8),
        ({"large": 16}, 0.6, 2),
        ({"on_a_gpu": 60}, 0.012, 0.4),
    ],
)
def test_it_passes_one_only_when_many_streams_are_slow(streams, gap, load):
    assert Server().run(15, gap, **streams) == pytest.approx(load)


def test_it_covers_the_last_ten_seconds_however_often_it_is_read():
    server = Server()
    server.run(3600)
    assert server.run(15, 0.06, small=48) == pytest.approx(2)
    assert server.run(0) == pytest.approx(2)  # a second scraper
    afterwards = [server.run(0.25) for _ in range(48)]
    assert afterwards[35] == pytest.approx(2)
    assert afterwards[39:] == [0] * 9
