"""A reply's tokens as text: its reasoning, its answer up to any stop string, and its calls."""

import hashlib
from itertools import groupby

from pipit_model.text.tokenizer import Tokenizer
from pipit_model.text.tools import reader
from pipit_model.text.tools.reader import ReplyReader, Rules, Takeover
from pipit_server.engine.decoder.messages import Logprobs, Request
from pipit_server.service.generate.deltas import CallDelta, PackedLogprobs, Token
from pipit_server.service.generate.stop_strings import StopFilter


class Transcript:
    def __init__(
        self, request: Request, tokenizer: Tokenizer, stops: list[str], rules: Rules
    ) -> None:
        self.tokens: list[Token] = []
        self.stops, self.reader = StopFilter(stops), ReplyReader(rules)
        self._tokenizer, self._decoder = tokenizer, tokenizer.incremental()
        self._request, self._rules, self._taken = request, rules, 0
        # SentencePiece puts a space before a turn's first word, which is dropped. Under a
        # grammar, a leading space was asked for and stays.
        is_free = rules.begins_turn and not rules.is_constrained
        self._skips_space = is_free and tokenizer.adds_leading_space
        self._reasoning: list[str] = []
        self._answer: list[str] = []
        self._calls: list[reader.CallPiece] = []

    @property
    def settled(self) -> int:
        """How many tokens are final. The last few may go if a grammar takes over before them."""
        return len(self.tokens) - self.reader.unsettled

    def append(
        self, token: int, logprobs: Logprobs | None, *, is_stop: bool, is_last: bool
    ) -> Takeover | None:
        is_special = token in self._tokenizer.special_ids
        text = "" if is_stop or is_special else self._decoder.push(token)
        if is_last and not self.reader.is_calling:
            text += self._decoder.flush()
        if self._skips_space and text:
            text, self._skips_space = text.removeprefix(" "), False
        self.tokens.append(Token(token, text, logprobs and PackedLogprobs(logprobs)))
        if is_special and not is_stop:
            self.reader.push(self._tokenizer.piece(token), is_special=True)
        if text or is_stop or not is_special:
            self.reader.push(text)
        if is_last and not self.reader.takeover:
            self.reader.end(by_token=is_stop)
        self._sort_pieces(is_last)
        takeover, self.reader.takeover = self.reader.takeover, None
        if takeover:
            del self.tokens[len(self.tokens) - takeover.dropped :]
            self._decoder = self._tokenizer.incremental()
        elif self.reader.is_reasoning and not is_last:
            return self._hold_to_budget()
        return takeover

    def end(self) -> None:
        """Gives out what is held back, for a reply that turns out to have had its last token."""
        self.reader.end(by_token=False)
        self._sort_pieces(is_last=True)

    def _hold_to_budget(self) -> Takeover | None:
        """Writes the closing marker once the reasoning's budget is spent, if an answer fits."""
        thinking, budget = self._rules.thinking, self._rules.reasoning_budget
        if thinking is None or self.reader.reasoning_tokens != budget:
            return None
        closing = self._tokenizer.encode(f"\n{thinking.closing}", add_special_tokens=False)
        if len(self.tokens) + len(closing) >= self._request.max_tokens:
            return None
        self._decoder = self._tokenizer.incremental()  # without the bytes of a broken character
        for token in closing:
            self.append(token, None, is_stop=False, is_last=False)
        return Takeover(0, None, is_free=True)

    def take(self) -> tuple[str, str, list[CallDelta], list[Token]]:
        """The reasoning, text, calls and tokens that are new since this was last called."""
        calls = []
        for number, group in groupby(self._calls, lambda piece: piece.number):
            _, (name, *_), arguments = zip(*group, strict=True)
            calls.append(
                CallDelta(number, name and self._call_id(number), name, "".join(arguments))
            )
        reasoning, text = "".join(self._reasoning), "".join(self._answer)
        tokens = self.tokens[self._taken : self.settled]
        self._taken, self._reasoning, self._answer, self._calls = self.settled, [], [], []
        return reasoning, text, calls, tokens

    def _sort_pieces(self, is_last: bool) -> None:
        answer = ""
        for piece in self.reader.pieces:
            if isinstance(piece, reader.Answer):
                answer += piece.text
            elif isinstance(piece, reader.Reasoning):
                self._reasoning.append(piece.text)
            elif piece.name or piece.arguments:
                self._calls.append(piece)
        self.reader.pieces.clear()
        self._answer.append(self.stops.push(answer, is_last=is_last or self.reader.is_calling))

    def _call_id(self, number: int) -> str:
        """A seeded request gets the same ids, and a later turn gets others."""
        prompt = self._request.prompt_ids
        source = f"{self._request.sampling.seed} {len(prompt)} {prompt[-256:]} {number}"
        return f"call_{hashlib.sha256(source.encode()).hexdigest()[:24]}"
