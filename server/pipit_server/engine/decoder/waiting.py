"""The sequences that wait for a place in the batch, and whose turn it is."""

from collections import Counter, deque

from pipit_server.engine.decoder.sequence import Sequence


class WaitingLine:
    """Each caller has a line of its own for each model."""

    def __init__(self) -> None:
        self._preempted: deque[Sequence] = deque()
        self._lines: dict[tuple[str, int], deque[Sequence]] = {}  # least recently served first
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def append(self, sequence: Sequence) -> None:
        """One whose reply has begun goes before its caller's others."""
        line = self._lines.setdefault(_party(sequence), deque())
        (line.appendleft if sequence.request.output_ids else line.append)(sequence)
        self._count += 1

    def put_back(self, sequence: Sequence) -> None:
        """A preempted sequence goes before all others."""
        self._preempted.appendleft(sequence)
        self._count += 1

    def next(self, running: list[Sequence]) -> Sequence:
        """The oldest of the caller that has the fewest running. It stays until it is removed."""
        if self._preempted:
            return self._preempted[0]
        if len(self._lines) == 1:
            return next(iter(self._lines.values()))[0]
        rows = Counter(_party(sequence) for sequence in running)
        return self._lines[min(self._lines, key=rows.__getitem__)][0]

    def remove(self, sequence: Sequence) -> None:
        self._count -= 1
        if sequence in self._preempted:
            self._preempted.remove(sequence)
            return
        line = self._lines.pop(_party(sequence))
        line.remove(sequence)
        if line:
            self._lines[_party(sequence)] = line


def _party(sequence: Sequence) -> tuple[str, int]:
    return sequence.request.caller, sequence.request.model
