"""Bounded amounts that keys share fairly: above all, the places in each model's queue."""

from collections import defaultdict

from pipit_server.errors import Overloaded, TooLarge
from pipit_server.service.admission.call import Call

# A caller may hold this many times what is left free. So one flood takes four fifths at most,
# several floods settle at equal shares, and nothing that was admitted is ever thrown out.
_HELD_PER_FREE = 4


class Quota:
    def __init__(self, capacity: int) -> None:
        """One caller may take the whole capacity, unless several keys share it."""
        self.capacity, self.used = capacity, 0
        self._held = defaultdict[str, int](int)

    def has_room(self, amount: int) -> bool:
        return self.used + amount <= self.capacity

    def is_fair(self, call: Call, amount: int) -> bool:
        if not (call.shares_quotas and (held := self._held[call.caller])):
            return True
        return held + amount <= _HELD_PER_FREE * (self.capacity - self.used - amount)

    def change(self, caller: str, amount: int) -> None:
        self.used += amount
        self._held[caller] += amount


class Places:
    """What one call holds of the queue."""

    def __init__(self, quota: Quota, caller: str, count: int) -> None:
        self._quota, self._caller, self._count = quota, caller, count
        quota.change(caller, count)

    def release(self, count: int | None = None) -> None:
        """Give back so many, or all that are left."""
        if self._count:
            count = self._count if count is None else min(count, self._count)
            self._count -= count
            self._quota.change(self._caller, -count)


class ModelQueue:
    def __init__(self, model: str, max_running: int, max_waiting: int) -> None:
        self._model = model
        self.max_running, self.max_waiting = max_running, max_waiting
        self._limits = f"{max_running} running and {max_waiting} waiting"
        self.quota = Quota(max_running + max_waiting)
        # As the engine last reported.
        self.running = 0
        self.kv_usage = 0.0

    @property
    def waiting(self) -> int:
        return max(self.quota.used - self.running, 0)

    def reserve(self, call: Call, count: int = 1) -> Places:
        """Takes all the places or none. Call it before costly work, so that a refusal is quick."""
        limits = self._limits
        if count > self.quota.capacity:
            raise TooLarge(f"this asks for {count} replies, but {self._model} takes {limits}")
        if not self.quota.has_room(count):
            raise Overloaded(f"{self._model} is full, at its limits of {limits}; try again shortly")
        if not self.quota.is_fair(call, count):
            raise Overloaded(
                f"this key holds its share of {self._model}'s {limits}; try again shortly"
            )
        places = Places(self.quota, call.caller, count)
        call.cleanup.callback(places.release)
        return places
