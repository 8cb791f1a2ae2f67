"""The sequences that wait for a place in the batch, and whose turn it is."""

from collections import Counter, deque

from pipit_server.engine.decoder.sequence import Sequence


class WaitingLine:
    """There is one line for each pair of a caller and a model, and the lines take turns."""

    def __init__(self) -> None:
        self._preempted: deque[Sequence] = deque()
        self._lines: dict[tuple[str, int], deque[Sequence]] = {}  # least recently served first

    def __bool__(self) -> bool:
        return bool(self._preempted or self._lines)

    def append(self, sequence: Sequence) -> None:
        """A sequence whose reply has already begun goes to the front of its line."""
        line = self._lines.setdefault(_party(sequence), deque())
        (line.appendleft if sequence.request.output_ids else line.append)(sequence)

    def put_back(self, sequence: Sequence) -> None:
        """A preempted sequence goes before all others."""
        self._preempted.appendleft(sequence)

    def next(self, running: list[Sequence]) -> Sequence:
        """The first of the line that has the fewest sequences running. It is not removed."""
        if self._preempted:
            return self._preempted[0]
        if len(self._lines) == 1:
            return next(iter(self._lines.values()))[0]
        rows = Counter(_party(sequence) for sequence in running)
        return self._lines[min(self._lines, key=rows.__getitem__)][0]

    def remove(self, sequence: Sequence) -> None:
        if sequence in self._preempted:
            self._preempted.remove(sequence)
            return
        line = self._lines.pop(_party(sequence))
        line.remove(sequence)
        if line:
            self._lines[_party(sequence)] = line


def _party(sequence: Sequence) -> tuple[str, int]:
    return sequence.request.caller, sequence.request.model
