"""A reply's tokens as text: its reasoning, its answer up to any stop string, and its calls."""

import hashlib
from itertools import groupby, repeat, zip_longest
from operator import attrgetter

from pipit_model.text.tokenizer import Tokenizer
from pipit_model.text.tools import reader
from pipit_model.text.tools.reader import ReplyReader, Rules, Takeover
from pipit_server.engine.decoder.messages import Logprobs, Request
from pipit_server.service.generate.deltas import CallDelta, PackedLogprobs, Token
from pipit_server.service.generate.stop_strings import StopFilter

_NUMBER = attrgetter("number")
_MOST_UNREAD = 32  # tokens, so that no single turn of the event loop reads whole replies


class Transcript:
    """Where no text can end or steer the reply, tokens wait and are then read together."""

    def __init__(
        self, request: Request, tokenizer: Tokenizer, stops: list[str], rules: Rules
    ) -> None:
        self.tokens: list[Token] = []  # those that have been read
        self.settled = 0  # final tokens. The last few may go if a grammar takes over before them.
        self.stop_ids = request.stop_token_ids
        self._unread: list[int] = []
        self._unread_logprobs: list[PackedLogprobs] = []
        self._has_stops = bool(stops)
        self.stops, self.reader = StopFilter(stops), ReplyReader(rules)
        self._tokenizer, self._decoder = tokenizer, tokenizer.incremental()
        self._request, self._rules, self._taken = request, rules, 0
        # SentencePiece puts a space before a turn's first word, which is dropped. Under a
        # grammar, a leading space was asked for and stays.
        is_free = rules.begins_turn and not rules.is_constrained
        self._skips_space = is_free and tokenizer.adds_leading_space
        self._may_wait = self._is_plain()
        self._reasoning: list[str] = []
        self._answer: list[str] = []
        self._calls: list[reader.CallPiece] = []

    def extend(self, ids: list[int], logprobs: list[Logprobs], is_last: bool) -> Takeover | None:
        self._unread += ids
        if logprobs:
            self._unread_logprobs += map(PackedLogprobs, logprobs)
        if is_last or not self._may_wait or len(self._unread) >= _MOST_UNREAD:
            return self.catch_up(is_last)
        self.settled += len(ids)
        return None

    def catch_up(self, is_last: bool = False) -> Takeover | None:
        """The engine runs ahead of us, so the tokens after a stop or a takeover are dropped."""
        if not self._unread:
            return None
        ids, logprobs, takeover = self._unread, self._unread_logprobs, None
        self._unread, self._unread_logprobs = [], []
        while ids and not (self._may_wait or takeover or self.stops.has_stopped):
            takeover = self._read(ids.pop(0), logprobs[:1], is_last and not ids)
            del logprobs[:1]
            self._may_wait = self._is_plain()
        if ids and self._may_wait and not takeover:
            self._answer.append(self._decode(ids, logprobs, is_last))
        self.settled = len(self.tokens) - self.reader.unsettled
        return takeover

    def _is_plain(self) -> bool:
        return self.reader.is_plain and not (self._has_stops or self._skips_space)

    def _decode(self, ids: list[int], logprobs: list[PackedLogprobs], flushes: bool) -> str:
        special, stop_ids, decode = self._tokenizer.special_ids, self.stop_ids, self._decoder.push
        texts = ["" if token in stop_ids or token in special else decode(token) for token in ids]
        if flushes:
            texts[-1] += self._decoder.flush()
        if self._skips_space and texts[0]:
            texts[0], self._skips_space = texts[0].removeprefix(" "), False
        self.tokens += map(tuple.__new__, repeat(Token), zip_longest(ids, texts, logprobs))
        return "".join(texts)

    def _read(self, token: int, logprobs: list[PackedLogprobs], is_last: bool) -> Takeover | None:
        text = self._decode([token], logprobs, is_last and not self.reader.is_calling)
        is_special, is_stop = token in self._tokenizer.special_ids, token in self.stop_ids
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
        self.catch_up()
        self.reader.end(by_token=False)
        self._sort_pieces(is_last=True)
        self.settled = len(self.tokens)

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
            self._read(token, [], is_last=False)
        return Takeover(0, None, is_free=True)

    def take(self) -> tuple[str, str, list[CallDelta], list[Token]]:
        """The reasoning, text, calls and tokens that are new since this was last called."""
        self.catch_up()
        calls = self._call_deltas() if self._calls else []
        reasoning, text = "".join(self._reasoning), "".join(self._answer)
        tokens = self.tokens[self._taken : self.settled]
        self._taken, self._reasoning, self._answer, self._calls = self.settled, [], [], []
        return reasoning, text, calls, tokens

    def _call_deltas(self) -> list[CallDelta]:
        deltas = []
        for number, group in groupby(self._calls, _NUMBER):
            _, (name, *_), arguments = zip(*group, strict=True)
            call_id = name and self._call_id(number)
            deltas.append(CallDelta(number, call_id, name, "".join(arguments)))
        return deltas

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
