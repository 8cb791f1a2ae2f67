"""The Prometheus metrics. Every label's values come from a fixed set, never from a request."""

import functools
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable
from typing import Protocol

import prometheus_client
from prometheus_client import CollectorRegistry, Gauge, ProcessCollector

from pipit_server.config.options import TARGET_TOKEN_SECONDS
from pipit_server.saturation import InterTokenLoad

_SECONDS = (
    *(0.0001, 0.0002, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075),
    *(0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 30, 60, 120, 300),
)
_SEQUENCES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)


class Counter(prometheus_client.Counter):
    """Only the event loop counts, so this and the histogram skip the library's locks."""

    def inc(self, amount: float = 1, exemplar: object = None) -> None:
        self._value._value += amount


class Histogram(prometheus_client.Histogram):
    def observe(self, amount: float, exemplar: object = None, times: int = 1) -> None:
        self._sum._value += amount * times
        self._buckets[bisect_left(self._upper_bounds, amount)]._value += times


class Occupancy(Protocol):
    """How full one loaded version of a model is."""

    running: int
    kv_usage: float

    @property
    def waiting(self) -> int: ...


class Metrics:
    def __init__(self, target_token_seconds: float = TARGET_TOKEN_SECONDS) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        by_model, by_call = ("model",), ("model", "transport", "endpoint")

        def counter(name: str, text: str, labels: tuple[str, ...] = by_model) -> Counter:
            return Counter(name, text, labels, namespace="pipit", registry=registry)

        def gauge(name: str, text: str, labels: tuple[str, ...] = by_model) -> Gauge:
            return Gauge(name, text, labels, namespace="pipit", registry=registry)

        def histogram(
            name: str,
            text: str,
            labels: tuple[str, ...] = by_model,
            buckets: tuple[float, ...] = _SECONDS,
        ) -> Histogram:
            return Histogram(name, text, labels, "pipit", registry=registry, buckets=buckets)

        self.requests = counter("requests", "Calls that have ended.", (*by_call, "outcome"))
        self.duration = histogram("request_duration_seconds", "Length of a call.", by_call)
        self.engine_restarts = counter("engine_restarts", "Restarts of the worker process.", ())
        self.load_duration = histogram("model_load_duration_seconds", "Time to load the weights.")
        self.failed_loads = counter("failed_model_loads", "Loads on demand that failed.")
        self.memory_capacity = gauge("memory_capacity_bytes", "What all models may take.", ())
        self.memory_claimed = gauge("memory_claimed_bytes", "What the loaded models can take.", ())
        self.busy = counter("engine_busy_seconds", "The worker's time in a model's steps.")
        self.running = gauge("requests_running", "Requests in the engine's batch.")
        self.waiting = gauge("requests_waiting", "Requests admitted but not in the batch.")
        self.batch_size = histogram("batch_size", "Sequences or items a step.", buckets=_SEQUENCES)
        self.queue = histogram("queue_duration_seconds", "From arrival to the first step.")
        self.first_token = histogram("time_to_first_token_seconds", "From arrival to a token.")
        self.inter_token = histogram("inter_token_seconds", "Time between a request's tokens.")
        self.inter_token_load = InterTokenLoad(self.inter_token, target_token_seconds)
        load = gauge("inter_token_load_ratio", "Over 1, too many streams slow each other.", ())
        load.set_function(self.inter_token_load.read)
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens, cached ones included.")
        self.cached_tokens = counter("cached_tokens", "Prompt tokens found in the prefix cache.")
        self.generated_tokens = counter("generated_tokens", "Tokens generated for callers.")
        self.draft_tokens = counter("draft_tokens", "Tokens guessed, by look-up or by a draft.")
        self.accepted_draft_tokens = counter("accepted_draft_tokens", "Guesses that were right.")
        self.truncated_texts = counter("truncated_texts", "Texts cut to fit an encoder.")
        self.preemptions = counter("preemptions", "Sequences that gave up their KV pages.")
        self.kv_usage = gauge("kv_cache_usage_ratio", "Share of KV pages held by running requests.")
        self._versions: defaultdict[str, list[Occupancy]] = defaultdict(list)
        self.of_calls = functools.cache(self._of_calls)

    def _of_calls(
        self, model: str, transport: str, endpoint: str, outcome: str
    ) -> tuple[Counter, Histogram]:
        labels = model, transport, endpoint
        return self.requests.labels(*labels, outcome), self.duration.labels(*labels)

    def watch_worker(self, pid: Callable[[], int]) -> None:
        ProcessCollector("pipit_worker", pid, registry=self.registry)

    def watch(self, model: str, occupancy: Occupancy, *, has_kv_cache: bool) -> None:
        """While a model is being replaced, its gauges cover both versions."""
        versions = self._versions[model]
        versions.append(occupancy)
        self.running.labels(model).set_function(lambda: sum(v.running for v in versions))
        self.waiting.labels(model).set_function(lambda: sum(v.waiting for v in versions))
        if has_kv_cache:
            self.kv_usage.labels(model).set_function(lambda: max(v.kv_usage for v in versions))

    def unwatch(self, model: str, occupancy: Occupancy) -> None:
        self._versions[model].remove(occupancy)
        if not self._versions[model]:
            del self._versions[model]
            for gauge in (self.running, self.waiting, self.kv_usage):
                gauge.labels(model)  # older clients refuse to remove what is not there
                gauge.remove(model)
