"""Cuts a growing text at its first stop string."""

from bisect import bisect_left
from collections.abc import Sequence


class StopFilter:
    """Holds back any tail that may yet turn out to be the start of a stop string.

    Each character is tried once as the end of a stop string, and given up once as the start of one.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = tuple(sorted(stops))
        self._initials = {stop[0] for stop in stops}
        self._held = ""
        self.has_stopped = False
        self.found: str | None = None

    def push(self, text: str, *, is_last: bool = False) -> str:
        """Returns the text that is now sure to be part of the reply."""
        if not self._stops or (not self._held and self._initials.isdisjoint(text)):
            return text
        text = self._held + text
        new_ends = range(len(self._held) + 1, len(text) + 1)
        if any(text.endswith(self._stops, 0, end) for end in new_ends):
            self.has_stopped, self._held = True, ""
            cut, self.found = min((text.find(stop), stop) for stop in self._stops if stop in text)
            return text[:cut]
        safe = len(text) if is_last else 0
        while not self._begins_a_stop(text[safe:]):
            safe += 1
        self._held = text[safe:]
        return text[:safe]

    def _begins_a_stop(self, tail: str) -> bool:
        at = bisect_left(self._stops, tail)
        return at < len(self._stops) and self._stops[at].startswith(tail)
