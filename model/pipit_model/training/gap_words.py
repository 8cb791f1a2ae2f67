"""Decides whether a word like NA is a gap, or a class or category such as North America."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from shlex import quote
from statistics import fmean

from pipit_model.inputs import cells
from pipit_model.training.recipe import TrainingError

_ALSO_NAMES = ("na", "n/a", "null")
_LONGEST_CODE = 5
_RARE = 0.25  # of the other values' mean count


@dataclass(frozen=True)
class GapWords:
    """What the user has settled. It holds for the label and for every column of categories."""

    gaps: Collection[str] = ()
    values: Collection[str] = ()

    def __post_init__(self) -> None:
        for word in (*self.gaps, *self.values):
            if not word or not cells.is_missing(word):
                raise TrainingError(
                    f"--gap and --not-gap take a word that may mark a gap, like NA; got {word!r}"
                )
            if word in self.gaps and word in self.values:
                raise TrainingError(f"{word!r} is given to both --gap and --not-gap")

    def find(self, name: str, texts: list[str], notes: list[str], *, is_label: bool) -> set[str]:
        """The spellings that are gaps in this column."""
        counts = Counter(texts)
        words = [text for text in counts if cells.is_missing(text)]
        others = Counter({text: n for text, n in counts.items() if not cells.is_missing(text)})
        gaps = set()
        for word in words:
            if word in self.gaps or word in self.values:
                is_gap: bool | None = word in self.gaps
            elif (is_gap := _is_gap(word, counts[word], others, is_label)) is None:
                # Gaps get a category too, so with no other kind of gap the answer is moot.
                if is_label or len(words) > 1:
                    raise TrainingError(
                        f"in column {name!r}, {word!r} ({counts[word]} of {len(texts)} rows) may "
                        f"be a gap, or a value like {next(iter(others))!r:.40}. Say which with "
                        f"--gap {quote(word)} or --not-gap {quote(word)}"
                    )
                is_gap = True
                notes.append(_note(name, word, "a gap", "--not-gap"))
            elif not is_gap and word.casefold() == "na":
                notes.append(_note(name, word, "a value", "--gap"))
            if is_gap:
                gaps.add(word)
        return gaps


def _note(name: str, word: str, meaning: str, flag: str) -> str:
    return f"in column {name!r}, {word!r} is taken for {meaning} ({flag} {word} says otherwise)"


def _is_gap(word: str, count: int, others: Counter[str], is_label: bool) -> bool | None:
    """None if it could be either. `others` counts the column's values that are surely no gaps."""
    key = word.casefold()
    if key == "none" or (word == "-" and "+" in others):
        return False
    if key not in _ALSO_NAMES or all(cells.parse_number(text) is not None for text in others):
        return True
    is_rare = count < _RARE * fmean(others.values())
    if key == "na":
        alike = [text for text in others if _letter_case(text) == _letter_case(word)]
        # NO and No are more often an answer than a code.
        has_twin = any(len(text) == 2 and text.casefold() != "no" for text in alike)
        # No program writes a gap as Na, so that needs less to speak for it.
        if has_twin and (word == "Na" or (max(map(len, others)) == 2 and not is_rare)):
            return False
        if word == "Na" or (len(alike) == len(others) and max(map(len, alike)) <= _LONGEST_CODE):
            return None
    # A word that is as common as a class may be one, and dropping its rows would lose the class.
    return None if is_label and not is_rare else True


def _letter_case(text: str) -> tuple[bool, bool]:
    return text.isupper(), text.islower()
