"""The plain forms that a value may take, each of which any notation can write a rule for."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from pipit_server.engine.grammars import lark
from pipit_server.engine.grammars.schemas.patterns import for_whole_text
from pipit_server.engine.grammars.schemas.reading import Bound

MOST_UNORDERED = 64  # keys of an object, or values of a set: a rule's parameter has a bit for each


@dataclass(eq=False)
class Value:
    """It exists before its forms are known, since these may hold the value itself."""

    forms: list["Form"] = field(default_factory=list)

    @property
    def listed(self) -> list[str]:
        return [each for form in self.forms if isinstance(form, Listed) for each in form.scalars]


@dataclass(frozen=True)
class Listed:
    scalars: tuple[str, ...]  # as JSON, since Python takes 1, 1.0 and True for the same


@dataclass(frozen=True)
class Range:
    is_integer: bool
    low: Bound
    high: Bound


@dataclass(frozen=True)
class Multiples:
    is_integer: bool
    rule: str  # llguidance's own, since Lark cannot say `multipleOf`


@dataclass(frozen=True)
class Text:
    least: int = 0
    most: float = math.inf
    patterns: tuple[str, ...] = ()  # each is found somewhere in it
    unmatched: tuple[str, ...] = ()  # none of these is

    def terminal(self, matching: Callable[[str], str] = lark.matching) -> str:
        """For its contents. `matching` gives the terminal for all that one pattern matches."""
        rules = [matching(for_whole_text(pattern)) for pattern in self.patterns]
        if not rules or self.least or self.most < math.inf:
            rules.insert(0, matching(rf"[\s\S]{lark.times(self.least, self.most)}"))
        rules += (f"~{matching(for_whole_text(pattern))}" for pattern in self.unmatched)
        return " & ".join(rules)


@dataclass(frozen=True)
class Array:
    prefix: tuple[Value, ...]
    item: Value | None  # for those after the prefix
    least: int
    most: float


@dataclass(frozen=True)
class Set:
    """An array that has each of the items at most once."""

    items: tuple[Value, ...]
    least: int
    most: float


@dataclass(frozen=True)
class Object:
    named: tuple[tuple[str, Value], ...]
    required: frozenset[str]
    unnamed: tuple[tuple[Text, Value], ...]  # each kind of other key, with its value
    # Of the named keys that are optional; or if there are none, of the unnamed ones.
    least: int = 0
    most: float = math.inf


Form = Listed | Range | Multiples | Text | Array | Set | Object
