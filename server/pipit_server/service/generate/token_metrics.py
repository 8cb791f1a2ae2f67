"""One language model's series, looked up once because they change with every step."""

from itertools import groupby

from pipit_server.metrics import Metrics


class TokenMetrics:
    def __init__(self, metrics: Metrics, model: str) -> None:
        self.batch_size = metrics.batch_size.labels(model)
        self.queue = metrics.queue.labels(model)
        self.first_token = metrics.first_token.labels(model)
        self.inter_token = metrics.inter_token.labels(model)
        self.prompt_tokens = metrics.prompt_tokens.labels(model)
        self.cached_tokens = metrics.cached_tokens.labels(model)
        self.generated_tokens = metrics.generated_tokens.labels(model)
        self.draft_tokens = metrics.draft_tokens.labels(model)
        self.accepted_draft_tokens = metrics.accepted_draft_tokens.labels(model)
        self.preemptions = metrics.preemptions.labels(model)
        self.gaps: list[float] = []  # the seconds before each of this step's tokens

    def count_gaps(self) -> None:
        """At the end of a step, whose streams have nearly all waited equally long."""
        self.generated_tokens.inc(len(self.gaps))
        for seconds, equal_gaps in groupby(self.gaps):
            self.inter_token.observe(seconds, times=len(list(equal_gaps)))
        self.gaps.clear()
