"""One model's bounded queue, shared by every transport."""

from pipit_server.metrics import Metrics
from pipit_server.service.calls import Call
from pipit_server.service.errors import Overloaded, TooLarge


class Places:
    """What one call holds of the queue."""

    def __init__(self, queue: "Admission", count: int) -> None:
        self._queue, self._count = queue, count

    def release(self, count: int | None = None) -> None:
        """Give back so many, or all that are left."""
        count = self._count if count is None else min(count, self._count)
        self._count -= count
        self._queue.admitted -= count


class Admission:
    def __init__(self, model: str, max_running: int, max_waiting: int, metrics: Metrics) -> None:
        self._model = model
        self.max_running, self.max_waiting = max_running, max_waiting
        self.admitted = 0
        self.running = 0  # as the engine last reported
        metrics.running.labels(model).set_function(lambda: self.running)
        metrics.waiting.labels(model).set_function(lambda: max(self.admitted - self.running, 0))

    def reserve(self, call: Call, count: int = 1) -> Places:
        """All or nothing, and before any costly work, so that a refusal is quick."""
        capacity = self.max_running + self.max_waiting
        limits = f"{self.max_running} running and {self.max_waiting} waiting"
        if count > capacity:
            raise TooLarge(f"this asks for {count} replies, but {self._model} takes {limits}")
        if self.admitted + count > capacity:
            raise Overloaded(f"{self._model} is full, at its limits of {limits}; try again shortly")
        self.admitted += count
        places = Places(self, count)
        call.cleanup.callback(places.release)
        return places
