"""A bounded amount that callers share."""

from collections import Counter

# A caller may hold this many times what is left free. So one flood takes four fifths at most,
# several floods settle at equal shares, and nothing that was admitted is ever thrown out.
_HELD_PER_FREE = 4


class Quota:
    def __init__(self, capacity: int, *, is_shared: bool) -> None:
        """Unless it `is_shared`, one caller may have all of it."""
        self.capacity, self.used = capacity, 0
        self.is_shared = is_shared
        self._held = Counter[str]()

    def has_room(self, amount: int) -> bool:
        return self.used + amount <= self.capacity

    def is_fair(self, caller: str, amount: int) -> bool:
        held, free = self._held[caller], self.capacity - self.used - amount
        return not (self.is_shared and held) or held + amount <= _HELD_PER_FREE * free

    def change(self, caller: str, amount: int) -> None:
        self.used += amount
        self._held[caller] += amount
