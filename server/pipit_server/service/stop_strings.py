"""Cuts a growing text at its first stop string."""

from collections.abc import Sequence


class StopFilter:
    """Holds back any tail that may yet turn out to be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.has_stopped = False

    def push(self, text: str, *, is_last: bool = False) -> str:
        """Returns the text that is now sure to be part of the reply."""
        if not self._stops:
            return text
        text = self._held + text
        if starts := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.has_stopped, self._held = True, ""
            return text[: min(starts)]
        safe = len(text) if is_last else min(_partial_start(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]


def _partial_start(text: str, stop: str) -> int:
    at = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
