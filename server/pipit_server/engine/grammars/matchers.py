"""llguidance: a grammar, and where each of its sequences stands in it."""

import json
import re
import time
from collections.abc import Container, Sequence
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from pipit_model.text.tokenizer import TextError, Tokenizer
from pipit_server.engine.grammars.lark import spelled
from pipit_server.engine.grammars.notations import rules_for_answer, rules_for_arguments
from pipit_server.engine.grammars.protocol import CallGrammar, Failure, Outlook
from pipit_server.engine.grammars.schemas import SchemaError, enforceable
from pipit_server.engine.grammars.schemas.forms import Value
from pipit_server.engine.grammars.usual_tokens import UsualTokens, allows

# An object with many optional keys in many forms needs wide rows, and escapes need a large lexer.
# The process has its own limits.
_LIMITS = LLParserLimits(
    verbose_errors=False,
    max_items_in_row=50_000,
    step_max_items=1_000_000,
    initial_lexer_fuel=20_000_000,
    step_lexer_fuel=600_000,
)
# SentencePiece adds a space at the start of a text. To avoid that, forced text is tokenized after
# this character, which merges with nothing.
_LEAD = "\x02"
# llguidance needs an EOS. For a model without one, this stands after its last token.
_NO_EOS = b"<no EOS>"
_LOOK_AHEAD_SECONDS = 0.05  # so that slow masks do not add up to the limit for one


class GrammarError(ValueError):
    """The grammar is at fault."""


class _Vocabulary:
    """A tokenizer in the shape that llguidance reads."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, eos: list[int]) -> None:
        self._tokenizer = tokenizer
        self.tokens, self.special_token_ids = tokenizer.spellings, sorted(tokenizer.special_ids)
        if not eos:
            eos, self.tokens = [len(self.tokens)], [*self.tokens, _NO_EOS]
            self.special_token_ids += eos
        # Only where it is needed, since it would change how Qwen splits `=name` or `_file`.
        adds_space = any(self.tokens[token] != b"a" for token in self._encode("a"))
        self._lead = _LEAD if adds_space else ""
        self.eos_token_id, self._lead_tokens = eos[0], len(self._encode(self._lead))
        self.index: LLTokenizer | None = None

    def _encode(self, text: str) -> list[int]:
        try:
            return self._tokenizer.encode(text, parse_special=False, add_special_tokens=False)
        except TextError:  # a model of characters lacks one of these
            return []

    def __call__(self, text: str | bytes) -> list[int]:
        """Tokenizes text that a grammar forces. It stays text even if it spells a special token."""
        text = text if isinstance(text, str) else text.decode()
        ids = self._encode(self._lead + text)[self._lead_tokens :]
        if self.index and b"".join([self.tokens[token] for token in ids]) != text.encode():
            return self.index.greedy_tokenize(text)  # the tokenizer has normalised it
        return ids


def index_vocabulary(tokenizer: Tokenizer, eos: list[int]) -> LLTokenizer:
    vocabulary = _Vocabulary(tokenizer, eos)
    vocabulary.index = LLTokenizer(TokenizerWrapper(vocabulary), eos_token=eos or None)
    return vocabulary.index


class Matchers:
    """Compiles the grammar once. Each sequence advances a copy."""

    def __init__(self, index: LLTokenizer, kind: str, source: str, is_mended: bool = False) -> None:
        grammar = _translate(kind, source, is_mended)
        self._start = LLMatcher(index, grammar, log_level=0, limits=_LIMITS)
        self._start.compute_bitmask()  # the first mask builds most of the lexer
        if self._start.is_error():
            raise GrammarError(_cause(self._start))
        has_eos = _NO_EOS not in index.decode_bytes([index.eos_token])
        self._missing_eos = None if has_eos else index.eos_token
        calls = CallGrammar(*json.loads(source)) if kind == "tools" else None
        self._usual = UsualTokens(index, _special_ids(calls) if calls else [])
        # Each sequence's copy, with how many tokens of the reply it has consumed.
        self._copies: dict[int, tuple[LLMatcher, int]] = {}

    def look_ahead(
        self, sequence: int, reply: Sequence[int], most: int, drafted: Sequence[int] = ()
    ) -> Outlook | Failure:
        """The mask after `reply`, and those through at most so many further tokens.

        These are the text that is forced, and then what is allowed of the `drafted` tokens.
        """
        deadline, outlook = time.process_time() + _LOOK_AHEAD_SECONDS, Outlook([], [])
        copy = self._copies.pop(sequence, None)
        matcher, consumed = copy or (self._start.deep_copy(), 0)
        matcher.consume_tokens(list(reply[consumed:]))
        guesses: list[int] = []
        is_forced = True
        while True:
            mask = self._usual.narrow(matcher, whole := matcher.compute_bitmask())
            mask = self._without_missing_eos(mask)
            if matcher.is_error() or not mask:
                if outlook.masks:  # an end that lies ahead is reported if the reply gets there
                    return Outlook(outlook.forced[:-1], outlook.masks)
                is_whole = not matcher.is_error()
                return Failure("stop", "") if is_whole else Failure("rejected", _cause(matcher))
            outlook.masks.append(mask)
            if len(outlook.forced) == most or time.process_time() > deadline:
                break
            if is_forced and not (guesses and allows(mask, guesses[0])):
                guesses = self._usual.only_token(mask) or self._usual.guesses(matcher, whole)
                if not guesses and list(drafted[: len(outlook.forced)]) == outlook.forced:
                    guesses, is_forced = list(drafted[len(outlook.forced) :]), False
            if not (guesses and allows(mask, guesses[0])):
                break
            matcher.consume_token(token := guesses.pop(0))
            outlook.forced.append(token)
        matcher.rollback(len(outlook.forced))
        self._copies[sequence] = matcher, len(reply)
        return outlook

    def _without_missing_eos(self, mask: bytes) -> bytes:
        """Empty if nothing else is allowed."""
        if self._missing_eos is None:
            return mask
        allowed = int.from_bytes(mask, "little") & ~(1 << self._missing_eos)
        return allowed.to_bytes(len(mask), "little") if allowed else b""

    def keep_only(self, sequences: Container[int]) -> None:
        """Frees the other copies, with the lexer states that their masks have tried."""
        self._copies = {key: copy for key, copy in self._copies.items() if key in sequences}


def _cause(matcher: LLMatcher) -> str:
    """In place of llguidance's account of its own limits, which is of no use to a caller."""
    error = matcher.get_error().removesuffix("<non-verbose/>").strip()
    if error.startswith("NoExtension"):
        return "it needs a character for which the model has no token"
    is_limit = re.search("max is|fuel|[Tt]oo many|too big|too complex|^panic", error)
    advice = "give it fewer alternatives or repetitions"
    return f"it is too complex for the limits on a grammar: {advice}" if is_limit else error


def _translate(kind: str, source: str, is_mended: bool) -> str:
    if kind == "regex":
        return LLMatcher.grammar_from_regex(source)
    if kind == "allowed_texts":
        texts = " | ".join(map(json.dumps, json.loads(source)))
        return LLMatcher.grammar_from_lark(f"start: TEXT\nTEXT: {texts}")
    if kind == "tools":
        return _from_calls(CallGrammar(*json.loads(source)))
    schema = json.loads(source)
    return _from_rules(rules_for_answer("start", _held(schema, strict=True), schema, is_mended))


def _from_rules(rules: list[str]) -> str:
    return LLMatcher.grammar_from_lark("\n".join(dict.fromkeys(rules)))


def _held(schema: Any, *, strict: bool, owner: str = "") -> Value:
    try:
        return enforceable(schema, strict=strict)
    except SchemaError as error:
        raise GrammarError(f"the schema of {owner}: {error}" if owner else str(error)) from None


def _special_ids(calls: CallGrammar) -> list[int]:
    spellings = calls.lead, calls.middle, calls.close, calls.separator or [], calls.end, calls.quote
    return [part for spelling in spellings for part in spelling if isinstance(part, int)]


def _from_calls(calls: CallGrammar) -> str:
    rules, each = [], []
    for at, (name, schema) in enumerate(calls.schemas.items()):
        each.append(f"{spelled([name, *calls.middle])} arguments{at} {spelled(calls.close)}")
        held = _held(schema, strict=name in calls.strict, owner=f"the tool {name}")
        rules += rules_for_arguments(f"arguments{at}", held, schema, calls)
    more = "" if calls.separator is None else f"({spelled(calls.separator)} call)*"
    start = f"start: {spelled(calls.lead)} call {more} {spelled(calls.end)}"
    if calls.answer is not None:
        start += " | answer"
        held = _held(calls.answer, strict=True, owner="the answer")
        rules += rules_for_answer("answer", held, calls.answer, is_mended=True)
    return _from_rules([start, f"call: {' | '.join(each)}", *rules])
