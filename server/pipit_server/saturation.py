"""Tells from the time between tokens whether a server has more streams than it can keep up with.

The queue does not show that. Streams join the batch long after it has stopped gaining throughput,
and each one then only slows the others.
"""

import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from prometheus_client import Histogram

# So few streams cost little more than one, so another replica would not speed up a slow model.
_FEW_STREAMS = 8
_WINDOW_SECONDS = 10


class _Totals(NamedTuple):
    moment: float
    gap_seconds: float
    gaps: float


class InterTokenLoad:
    """The mean time between tokens over its target, or the streams over a few if that is less."""

    def __init__(
        self, gaps: Histogram, target_seconds: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._gaps, self._target_seconds, self._clock = gaps, target_seconds, clock
        self._readings = deque([self._totals()])

    def read(self) -> float:
        """Covers the time since the newest reading that is a window old, whoever asked for it."""
        now, readings = self._totals(), self._readings
        if now.moment - readings[-1].moment >= 1:  # so that frequent scrapes take no more memory
            readings.append(now)
        while len(readings) > 1 and now.moment - readings[1].moment >= _WINDOW_SECONDS:
            readings.popleft()
        elapsed, gap_seconds, gaps = (new - old for new, old in zip(now, readings[0], strict=True))
        if not gaps:
            return 0
        streams = gap_seconds / elapsed  # a stream spends all its time between two tokens
        return min(gap_seconds / gaps / self._target_seconds, streams / _FEW_STREAMS)

    def _totals(self) -> _Totals:
        """Sums over all models, since they share the worker."""
        [family] = self._gaps.collect()
        seconds, count = (
            sum(sample.value for sample in family.samples if sample.name.endswith(suffix))
            for suffix in ("_sum", "_count")
        )
        return _Totals(self._clock(), seconds, count)
