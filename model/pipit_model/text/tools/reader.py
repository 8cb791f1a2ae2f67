"""Splits a reply, token by token, into reasoning, an answer and calls.

A reply runs free until a grammar has to take over. The reader says when: its caller then has the
engine go on from that token, under the grammar.
"""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from pipit_model.text.tools.arguments import Arguments, JsonArguments, Nesting, split_at
from pipit_model.text.tools.syntax import Syntax, Thinking
from pipit_model.text.tools.unmarked import CallSpotter


class Rules(NamedTuple):
    """What one reply may contain."""

    thinking: Thinking | None = None  # if the reply may reason
    starts_thinking: bool = False  # the prompt has opened the block
    syntax: Syntax | None = None  # if the reply may call
    names: Sequence[str] = ()  # of the tools
    is_constrained: bool = False  # a grammar holds all that follows the reasoning
    reasoning_budget: int | None = None  # in tokens
    begins_turn: bool = False  # or else the reply continues a text
    schemas: Mapping[str, Mapping[str, Any]] = {}  # of each tool's arguments
    answers_in_json: bool = False  # under a grammar that lets stray backslashes pass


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
    """Asks that the engine continue the reply under a grammar."""

    dropped: int  # tokens to take back first
    lead: str | None  # what is left before a call's name; None for the grammar of a whole answer
    is_free: bool = False  # no grammar yet: the engine only has to read tokens that we inserted


class ReplyReader:
    def __init__(self, rules: Rules) -> None:
        self._rules, self._syntax = rules, rules.syntax
        # The caller takes these two away after each token.
        self.pieces: list[Piece] = []
        self.takeover: Takeover | None = None
        # A constrained reply's first tokens are taken back unless they open the reasoning.
        self._before_grammar = 0
        self._spotter: CallSpotter | None = None
        self._token_starts: list[int] = []  # in the held text, while that may be an unmarked call
        self._answer_closing = self._answer_tail = ""
        self._json = Nesting() if rules.answers_in_json else None
        self.reasoning_tokens = self.calls = 0
        self._held, self._has_reasoned, self._has_thoughts = "", False, False
        self._to_skip = 0
        self._arguments: Arguments | None = None
        self._read: Callable[[], None] = self._read_start
        if rules.starts_thinking:
            self._read = self._read_reasoning
        elif not rules.thinking:
            self._read = self._read_first_words if rules.syntax else self._read_plain

    @property
    def unsettled(self) -> int:
        """How many of the last tokens may yet be taken back."""
        return self._before_grammar + len(self._token_starts)

    @property
    def is_reasoning(self) -> bool:
        return self._read == self._read_reasoning

    @property
    def is_calling(self) -> bool:
        return self._read in (self._read_name, self._read_arguments)

    @property
    def is_plain(self) -> bool:
        """Whether the rest of the reply is its answer as it comes, and so need not be pushed."""
        may_change = self._may_take_back or self._answer_closing or self._json
        return self._read == self._read_plain and not may_change

    def push(self, text: str, *, is_special: bool = False) -> None:
        """Reads one token. A special token is dropped unless it is a marker that is due here."""
        if self.is_reasoning:
            self.reasoning_tokens += 1
        if self._read == self._read_start and self._rules.is_constrained:
            self._before_grammar += 1
        if self._read in (self._read_first_words, self._read_unmarked) and self._may_take_back:
            self._token_starts.append(len(self._held))
        if not is_special or self.is_calling or self._expects(text):
            self._held += text
            self._read()
        elif self._read == self._read_plain and self._may_take_back and self._is_hint(text):
            self._read = self._read_first_words
        if text.isspace() and self._held.isspace():
            self._before_grammar = 0

    def end(self, *, by_token: bool) -> None:
        """Flushes what is held back. A constrained reply without an answer gets a takeover."""
        if self.is_reasoning:
            self.pieces.append(Reasoning(self._held.rstrip()))
            self._held, self._before_grammar = "", int(by_token and self._rules.is_constrained)
            self.reasoning_tokens -= by_token
        self._token_starts = []
        if self._before_grammar:
            self._hand_over()
        elif not self.is_calling and not (self._read == self._read_start and self._has_reasoned):
            self._say(self._held)
            if self._answer_tail.strip() not in ("", self._answer_closing):
                self.pieces.append(Answer(self._answer_tail))

    @property
    def _may_take_back(self) -> bool:
        """Whether the reply may turn out to be a call in bare JSON, which a grammar then redoes."""
        writes_json = self._syntax is not None and self._syntax.arguments is JsonArguments
        return writes_json and not self._rules.is_constrained

    def _is_hint(self, marker: str) -> bool:
        return self._syntax is not None and marker == self._syntax.hint

    def _expects(self, marker: str) -> bool:
        thinking, syntax = self._rules.thinking, self._syntax
        if self.is_reasoning:
            return thinking is not None and marker == thinking.closing
        if self._read == self._read_start and thinking and thinking.opening.startswith(marker):
            return not self._has_reasoned
        return syntax is not None and marker == syntax.opening and self._read != self._read_plain

    def _go(self, state: Callable[[], None], held: str) -> None:
        self._read, self._held = state, held
        state()

    def _read_start(self) -> None:
        """The state before the reasoning and just after it, in which whitespace is skipped."""
        assert self._rules.thinking
        thinking, text = self._rules.thinking, self._held.lstrip()
        wrapper = "" if self._rules.is_constrained else thinking.answer_opening
        opening = wrapper if self._has_reasoned else thinking.opening
        if not self._has_reasoned and text.startswith(opening):
            self._before_grammar = 0
            self._go(self._read_reasoning, text.removeprefix(opening))
        elif opening.startswith(text.rstrip() if self._has_reasoned else text):
            return
        elif self._rules.is_constrained:
            self._hand_over()
        elif self._has_reasoned:
            self._answer_closing = thinking.answer_closing
            self._go(self._read_first_words, text.removeprefix(opening).lstrip())
        else:
            self._go(self._read_first_words, self._held)

    def _hand_over(self) -> None:
        self.takeover, self._before_grammar = Takeover(self._before_grammar, None), 0
        self._read, self._held = self._read_first_words, ""

    def _read_reasoning(self) -> None:
        assert self._rules.thinking
        held = self._held if self._has_thoughts else self._held.lstrip()
        thought, self._held, rest = _split(held, self._rules.thinking.closing)
        self._has_thoughts |= bool(thought)
        self.pieces.append(Reasoning(thought))
        if rest is not None:
            self._has_reasoned = True
            self._go(self._read_start, rest)

    def _read_first_words(self) -> None:
        syntax, text = self._syntax, self._held.lstrip()
        if syntax is None:
            return self._go(self._read_plain, self._held)
        if self._may_take_back:
            self._spotter = CallSpotter(syntax, self._rules.names)
            return self._go(self._read_unmarked, self._held)
        if not self._rules.is_constrained:
            return self._go(self._read_answer, self._held)
        # Under a grammar, only a tool's name tells an unmarked call from an answer in JSON.
        starts = [syntax.opening]
        if not syntax.is_marked:
            lead = syntax.opening + syntax.lead
            starts = [f"{lead}{name}{syntax.middle}" for name in self._rules.names]
        if text.startswith(tuple(starts)):
            self._open(text.removeprefix(syntax.opening))
        elif not any(start.startswith(text) for start in starts):
            self._go(self._read_plain, self._held)
        return None

    def _read_unmarked(self) -> None:
        """An answer is held back for as long as it could be a call that has no marker."""
        assert self._syntax and self._spotter
        if (verdict := self._spotter.push(self._held[self._spotter.letters :])) is None:
            return
        starts, self._token_starts = [*self._token_starts, len(self._held)], []
        if verdict.name_at is None:
            self._go(self._read_answer if self._syntax.is_marked else self._read_plain, self._held)
            return
        # The grammar takes over before the name. Any arguments before that stay in the model's
        # sight, and it writes them again under their schema.
        kept = max(bisect_right(starts, verdict.name_at) - 1, 0)
        lead = f'{self._held[: verdict.name_at]} "'[starts[kept] :]
        self.takeover, self._to_skip = Takeover(len(starts) - 1 - kept, lead), len(lead)
        self._go(self._read_name, "")

    def _say(self, text: str) -> None:
        """The marker that closes a wrapped answer is left out, unless more text follows it."""
        if closing := self._answer_closing:
            text = self._answer_tail + text
            before, found, after = text.rpartition(closing)
            if after.strip() or not found:
                before += found + split_at(after, closing)[0]
            sure = before.rstrip()
            text, self._answer_tail = sure, text[len(sure) :]
        self.pieces.append(Answer("".join(map(self._json.push, text)) if self._json else text))

    def _read_plain(self) -> None:
        self._say(self._held)
        self._held = ""

    def _read_answer(self) -> None:
        assert self._syntax
        answer, self._held, rest = _split(self._held, self._syntax.opening)
        self._say(answer)
        if rest is not None:
            self._open(rest)

    def _open(self, rest: str) -> None:
        """Begins a call. `rest` shared the opening's last token, and is ignored if it is wrong."""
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
            self._arguments = self._syntax.arguments(self._rules.schemas.get(name, {}))
            self._go(self._read_arguments, rest)

    def _read_arguments(self) -> None:
        assert self._syntax and self._arguments
        (written, rest), self._held = self._arguments.push(self._held), ""
        self.pieces.append(CallPiece(self.calls - 1, None, written))
        if rest is not None:
            self._to_skip = len(self._syntax.close + (self._syntax.separator or ""))
            self._go(self._read_name, rest)


def _split(text: str, marker: str) -> tuple[str, str, str | None]:
    """Like `split_at`, but whitespace before a marker counts as part of the marker."""
    before, _, after = split_at(text, marker)
    sure = before.rstrip()
    return sure, text[len(sure) :] if after is None else "", after
