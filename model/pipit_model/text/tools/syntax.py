"""How a family of models writes its calls and its reasoning."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Thinking(NamedTuple):
    """The markers around reasoning and, in some families, around the answer that follows it."""

    opening: str
    closing: str
    answer_opening: str = ""
    answer_closing: str = ""


@dataclass(frozen=True)
class Syntax:
    """opening lead NAME middle ARGUMENTS close (separator NAME middle ARGUMENTS close)... end

    A model chooses to write the opening. A grammar holds it to the rest, letter for letter.
    """

    name: str
    signs: tuple[str, ...]  # which a chat template for it holds
    opening: str
    lead: str
    middle: str
    close: str
    separator: str | None  # None if a reply has one call at most
    end: str = ""
    is_marked: bool = True  # or else the opening counts only at the start of a reply
    hint: str = ""  # which these models are known to write before a call, in place of the opening

    def write(self, calls: Sequence[tuple[str, str]]) -> str:
        """From names, and arguments as JSON."""
        each = (f"{name}{self.middle}{arguments}{self.close}" for name, arguments in calls)
        return f"{self.opening}{self.lead}{(self.separator or '').join(each)}{self.end}"
