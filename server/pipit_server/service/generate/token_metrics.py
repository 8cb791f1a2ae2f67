"""Counts a step's tokens together, since each change of a metric takes a lock."""

from bisect import bisect_left
from itertools import groupby

from pipit_server.metrics import DecoderMetrics, Metrics


class TokenMetrics(DecoderMetrics):
    def __init__(self, metrics: Metrics, model: str) -> None:
        super().__init__(metrics, model)
        self.gaps: list[float] = []  # the seconds before each of this step's tokens

    def count_first_tokens(self, count: int, seconds: float) -> None:
        self.generated_tokens.inc(count)
        self.first_token.observe(seconds)

    def count_gaps(self) -> None:
        """At the end of a step, whose streams have nearly all waited equally long."""
        histogram = self.inter_token
        for seconds, equal_gaps in groupby(self.gaps):
            count = len(list(equal_gaps))
            self.generated_tokens.inc(count)
            # The library has no public way to observe one value many times.
            histogram._sum.inc(seconds * count)
            histogram._buckets[bisect_left(histogram._upper_bounds, seconds)].inc(count)
        self.gaps.clear()
