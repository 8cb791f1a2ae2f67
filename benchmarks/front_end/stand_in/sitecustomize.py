"""Python runs this at start-up if its folder is on PYTHONPATH. It takes the arithmetic out of a
real worker, which then reports tokens at a set rate, and embeds texts at once.

A request's seed is the rate, in tokens a second for all streams together. 0 sets no limit.
"""

import sys
import time
from collections.abc import Generator
from typing import Any

_WORDS = range(1000, 2000)  # in GPT-2's vocabulary


class StandInEngine:
    def __init__(self, *real_parts: object) -> None:
        self._requests: dict[int, Any] = {}
        self._written: dict[int, int] = {}  # tokens so far, by request
        self._due = 0.0

    def join(self, model: int, recipe: object) -> None:
        self._model = model

    def add(self, request: Any) -> None:
        if not self._requests:
            self._due = time.monotonic()
        self._requests[request.id], self._rate = request, request.sampling.seed

    def abort(self, request_id: int) -> None:
        self._requests.pop(request_id, None)
        self._written.pop(request_id, None)

    @property
    def has_work(self) -> bool:
        return bool(self._requests)

    def step(self) -> dict[int, Any]:
        from pipit_server.engine.decoder.messages import Started, StepReport, Update

        if self._rate:
            self._due += len(self._requests) / self._rate
            time.sleep(max(self._due - time.monotonic(), 0))
        started, updates, none = [], [], list[Any]()
        for number, request in list(self._requests.items()):
            count = self._written[number] = self._written.get(number, 0) + 1
            if count == 1:
                started.append(Started(number, self._model, time.monotonic(), 0))
            token, is_last = _WORDS[count % len(_WORDS)], count == request.max_tokens
            updates.append(
                Update(number, self._model, [token], none, none, "length" if is_last else None)
            )
            if is_last:
                self.abort(number)
        return {self._model: StepReport(started, updates, len(updates), [], len(self._requests), 0)}


def _install() -> None:
    from pipit_model.encoders.networks import TextEncoder
    from pipit_server.engine import loading

    compute, vectors = TextEncoder.run, list[Any]()

    def embed_at_once(encoder: TextEncoder, parts: list[Any]) -> Generator[None, None, Any]:
        """Every text gets the vector of the first."""
        if not vectors:
            vectors.append((yield from compute(encoder, parts)))
        return vectors[0][[0] * sum(map(len, parts))]

    setattr(loading, "SharedEngine", StandInEngine)  # noqa: B010
    setattr(TextEncoder, "run", embed_at_once)  # noqa: B010


if "pipit_server.worker.main" in sys.orig_argv:
    _install()
