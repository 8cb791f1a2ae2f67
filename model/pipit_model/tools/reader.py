"""Splits a reply, token by token, into reasoning, an answer and calls.

A reply runs free until a grammar has to take over. The reader says when: its caller then has the
engine go on from that token, under the grammar.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from pipit_model.tools.syntax import Syntax


class Rules(NamedTuple):
    thinking: tuple[str, str] | None = None  # the markers, if the reply may reason
    starts_thinking: bool = False  # the prompt has opened the block
    syntax: Syntax | None = None  # if the reply may call
    names: Sequence[str] = ()
    is_constrained: bool = False  # a grammar holds all that follows the reasoning


class Reasoning(NamedTuple):
    text: str


class Answer(NamedTuple):
    text: str


class CallPiece(NamedTuple):
    number: int
    name: str | None  # only in a call's first piece
    arguments: str


Piece = Reasoning | Answer | CallPiece


class Takeover(NamedTuple):
    dropped: int  # tokens to take back first
    lead: str | None  # what is left before a call's name; None for the grammar of a whole answer


class ReplyReader:
    def __init__(self, rules: Rules) -> None:
        self._rules, self._syntax = rules, rules.syntax
        self.pieces: list[Piece] = []  # its caller empties this
        self.takeover: Takeover | None = None  # and this
        self.unsettled = 0  # the last tokens, which may yet be taken back
        self.reasoning_tokens = self.calls = 0
        self._held, self._has_reasoned, self._has_thoughts = "", False, False
        self._to_skip = self._depth = 0
        self._in_string = self._is_escaped = False
        self._read: Callable[[], None] = self._read_start
        if rules.starts_thinking:
            self._read = self._read_reasoning
        elif not rules.thinking:
            self._read = self._read_first_words

    @property
    def is_calling(self) -> bool:
        return self._read in (self._read_name, self._read_arguments)

    def push(self, text: str, *, is_special: bool = False) -> None:
        """One token. A special one is silent, unless it means something where it stands."""
        if self._read == self._read_reasoning:
            self.reasoning_tokens += 1
        if self._read == self._read_start and self._rules.is_constrained:
            self.unsettled += 1
        if not is_special or self.is_calling or self._expects(text):
            self._held += text
            self._read()
        if text.isspace() and self._held.isspace():
            self.unsettled = 0

    def end(self, *, by_token: bool) -> None:
        """The engine has stopped. A constrained reply that has no answer yet goes on."""
        if self._read == self._read_reasoning:
            self.pieces.append(Reasoning(self._held.rstrip()))
            self._held, self.unsettled = "", int(by_token and self._rules.is_constrained)
            self.reasoning_tokens -= by_token
        if self.unsettled:
            self._hand_over()
        elif not self.is_calling and not (self._read == self._read_start and self._has_reasoned):
            self.pieces.append(Answer(self._held))

    def _expects(self, marker: str) -> bool:
        thinking, syntax = self._rules.thinking, self._syntax
        if self._read == self._read_reasoning:
            return thinking is not None and marker == thinking[1]
        if self._read == self._read_start and thinking and marker == thinking[0]:
            return not self._has_reasoned
        return syntax is not None and marker == syntax.opening and self._read != self._read_plain

    def _go(self, state: Callable[[], None], held: str) -> None:
        self._read, self._held = state, held
        state()

    def _read_start(self) -> None:
        """Before the reasoning or just after it, where whitespace counts for nothing."""
        assert self._rules.thinking
        opening, text = self._rules.thinking[0], self._held.lstrip()
        if not self._has_reasoned and text.startswith(opening):
            self.unsettled = 0
            self._go(self._read_reasoning, text.removeprefix(opening))
        elif not text or (not self._has_reasoned and opening.startswith(text)):
            return
        elif self._rules.is_constrained:
            self._hand_over()
        else:
            self._go(self._read_first_words, text if self._has_reasoned else self._held)

    def _hand_over(self) -> None:
        self.takeover, self.unsettled = Takeover(self.unsettled, None), 0
        self._read, self._held = self._read_first_words, ""

    def _read_reasoning(self) -> None:
        assert self._rules.thinking
        held = self._held if self._has_thoughts else self._held.lstrip()
        thought, self._held, rest = _split(held, self._rules.thinking[1])
        self._has_thoughts |= bool(thought)
        self.pieces.append(Reasoning(thought))
        if rest is not None:
            self._has_reasoned = True
            self._go(self._read_start, rest)

    def _read_first_words(self) -> None:
        syntax, text = self._syntax, self._held.lstrip()
        if syntax is None:
            return self._go(self._read_plain, self._held)
        if syntax.is_marked and not self._rules.is_constrained:
            return self._go(self._read_answer, self._held)
        # Under a grammar, only a tool's name tells an unmarked call from an answer in JSON.
        starts = [syntax.opening]
        if self._rules.is_constrained and not syntax.is_marked:
            lead = syntax.opening + syntax.lead
            starts = [f"{lead}{name}{syntax.middle}" for name in self._rules.names]
        if text.startswith(tuple(starts)):
            self._open(text.removeprefix(syntax.opening))
        elif not any(start.startswith(text) for start in starts):
            self._go(self._read_plain, self._held)
        return None

    def _read_plain(self) -> None:
        self.pieces.append(Answer(self._held))
        self._held = ""

    def _read_answer(self) -> None:
        assert self._syntax
        answer, self._held, rest = _split(self._held, self._syntax.opening)
        self.pieces.append(Answer(answer))
        if rest is not None:
            self._open(rest)

    def _open(self, rest: str) -> None:
        """`rest` came in the opening's last token. If it does not fit, it is passed over."""
        assert self._syntax
        lead = self._syntax.lead
        if not self._rules.is_constrained:
            lead, rest = lead.removeprefix(rest), ""
            self.takeover = Takeover(0, lead)
        self._to_skip = len(lead)
        self._go(self._read_name, rest)

    def _read_name(self) -> None:
        assert self._syntax
        name, found, rest = self._held[self._to_skip :].partition(self._syntax.middle)
        if found:
            self.pieces.append(CallPiece(self.calls, name, ""))
            self.calls += 1
            self._go(self._read_arguments, rest)

    def _read_arguments(self) -> None:
        assert self._syntax
        text, self._held = self._held, ""
        end = next((at for at, letter in enumerate(text, 1) if self._closes(letter)), None)
        self.pieces.append(CallPiece(self.calls - 1, None, text[:end]))
        if end is not None:
            self._to_skip = len(self._syntax.close + (self._syntax.separator or ""))
            self._go(self._read_name, text[end:])

    def _closes(self, letter: str) -> bool:
        """Whether this is the last letter of the arguments."""
        if self._in_string:
            self._in_string = self._is_escaped or letter != '"'
            self._is_escaped = letter == "\\" and not self._is_escaped
            return False
        self._in_string = letter == '"'
        self._depth += (letter == "{") - (letter == "}")
        return letter == "}" and not self._depth


def _split(text: str, marker: str) -> tuple[str, str, str | None]:
    """What is surely before the marker; what may begin it; and what follows it, if it is there.

    Whitespace before a marker belongs to it.
    """
    before, found, after = text.partition(marker)
    if found:
        return before.rstrip(), "", after
    tails = range(max(len(text) - len(marker), 0), len(text) + 1)
    sure = text[: next(at for at in tails if marker.startswith(text[at:]))].rstrip()
    return sure, text[len(sure) :], None
