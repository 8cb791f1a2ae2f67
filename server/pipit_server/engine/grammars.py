"""Structured output: llguidance grammars, compiled off the step thread."""

import json
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from pipit_server.engine.engine import Engine
from pipit_server.engine.requests import Grammar, Request, StepReport, Update
from pipit_server.engine.sequence import Constraint

if TYPE_CHECKING:
    from pipit_model.tokenizer import Tokenizer

# JSON allows endless whitespace, and a small model will happily fill its reply with it.
_ONE_LINE = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}


class GrammarError(ValueError):
    pass


class Matcher:
    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    @property
    def fault(self) -> str:
        return self._matcher.get_error()

    def fill_mask(self, mask: NDArray[np.int32]) -> None:
        mask[:] = np.frombuffer(self._matcher.compute_bitmask(), np.int32)[: len(mask)]

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)


class _Vocabulary:
    """A tokenizer in the shape that llguidance reads."""

    bos_token_id = None

    def __init__(self, tokenizer: "Tokenizer", eos: int) -> None:
        self._tokenizer, self.eos_token_id = tokenizer, eos
        self.tokens, self.special_token_ids = tokenizer.spellings, sorted(tokenizer.special_ids)

    def __call__(self, text: str | bytes) -> list[int]:
        """For text that a grammar forces, which stays text even if it spells a special token."""
        text = text if isinstance(text, str) else text.decode()
        return self._tokenizer.encode(text, parse_special=False, add_special_tokens=False)


class GrammarCompiler:
    """Its index of the vocabulary takes tens of MB, so it waits for the first grammar."""

    def __init__(self, open_tokenizer: Callable[[], "Tokenizer"], eos: frozenset[int]) -> None:
        self._open_tokenizer, self._ends = open_tokenizer, sorted(eos)
        self._index: LLTokenizer | None = None
        self._indexing = threading.Lock()

    def compile(self, grammar: Grammar) -> Constraint:
        if grammar.kind == "json_schema":
            source = LLMatcher.grammar_from_json_schema(grammar.source, defaults=_ONE_LINE)  # type: ignore[arg-type]
        elif grammar.kind == "regex":
            source = LLMatcher.grammar_from_regex(grammar.source)
        else:
            texts = (json.dumps(text, ensure_ascii=False) for text in json.loads(grammar.source))
            source = LLMatcher.grammar_from_lark(f"start: TEXT\nTEXT: {' | '.join(texts)}")
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._indexed(), source, log_level=0, limits=limits)
        matcher.compute_bitmask()  # the first mask builds most of the lexer, so do it here
        if matcher.is_error():
            raise GrammarError(matcher.get_error())
        return Matcher(matcher)

    def _indexed(self) -> LLTokenizer:
        with self._indexing:
            if self._index is None:
                vocabulary = _Vocabulary(self._open_tokenizer(), self._ends[0])
                self._index = LLTokenizer(TokenizerWrapper(vocabulary), eos_token=self._ends)
            return self._index


class GrammarGate:
    """Stands before an engine, and holds back each request until its grammar is compiled."""

    def __init__(
        self, engine: Engine, compiler: GrammarCompiler, nudge: Callable[[], None]
    ) -> None:
        """`nudge` is called from another thread when there is a reason to call `step`."""
        self._engine, self._compiler, self._nudge = engine, compiler, nudge
        self._threads = ThreadPoolExecutor(2, "grammar")
        self._compiling: dict[int, Future[Constraint]] = {}
        self._compiled: queue.SimpleQueue[Request] = queue.SimpleQueue()

    @property
    def has_work(self) -> bool:
        return self._engine.has_work

    def add(self, request: Request) -> None:
        if request.grammar is None:
            self._engine.add(request)
            return

        def announce(_: object) -> None:
            self._compiled.put(request)
            self._nudge()

        future = self._threads.submit(self._compiler.compile, request.grammar)
        self._compiling[request.id] = future
        future.add_done_callback(announce)

    def abort(self, request_id: int) -> None:
        if future := self._compiling.pop(request_id, None):
            future.cancel()
        self._engine.abort(request_id)

    def step(self) -> StepReport:
        rejected = []
        while not self._compiled.empty():
            request = self._compiled.get()
            if (future := self._compiling.pop(request.id, None)) is None:
                continue  # aborted meanwhile
            if error := future.exception():
                rejected.append(Update(request.id, [], [], [], "rejected", str(error)))
            else:
                self._engine.add(request, future.result())
        report = self._engine.step()
        report.updates.extend(rejected)
        return report
