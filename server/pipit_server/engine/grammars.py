"""Structured output: llguidance grammars, compiled off the step thread."""

import json
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from pipit_model.tokenizer.definition import read_definition
from pipit_server.engine.engine import Engine
from pipit_server.engine.requests import Grammar, Request, StepReport, Update
from pipit_server.engine.sequence import Constraint

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# JSON allows endless whitespace, and a small model will happily fill its reply with it.
_ONE_LINE = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}


class GrammarError(ValueError):
    pass


class Matcher:
    def __init__(self, matcher: "LLMatcher") -> None:
        self._matcher = matcher

    @property
    def fault(self) -> str:
        return self._matcher.get_error()

    def fill_mask(self, mask: NDArray[np.int32]) -> None:
        mask[:] = np.frombuffer(self._matcher.compute_bitmask(), np.int32)[: len(mask)]

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)


class GrammarCompiler:
    def __init__(self, tokenizer_folder: Path, drawable: int, eos: frozenset[int]) -> None:
        self._folder, self._drawable, self._eos = tokenizer_folder, drawable, sorted(eos)
        self._tokenizer: LLTokenizer | None = None  # most servers never need it
        self._lock = threading.Lock()

    def compile(self, grammar: Grammar) -> Constraint:
        from llguidance import LLMatcher, LLParserLimits, LLTokenizer

        with self._lock:
            if self._tokenizer is None:
                definition = json.dumps(read_definition(self._folder))
                self._tokenizer = LLTokenizer(definition, eos_token=self._eos)
        if grammar.kind == "json_schema":
            source = LLMatcher.grammar_from_json_schema(grammar.source, defaults=_ONE_LINE)  # type: ignore[arg-type]
        elif grammar.kind == "regex":
            source = LLMatcher.grammar_from_regex(grammar.source)
        else:
            texts = (json.dumps(text, ensure_ascii=False) for text in json.loads(grammar.source))
            source = LLMatcher.grammar_from_lark(f"start: TEXT\nTEXT: {' | '.join(texts)}")
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, source, log_level=0, limits=limits)
        matcher.compute_bitmask()  # the first mask builds most of the lexer, so do it here
        if matcher.is_error():
            raise GrammarError(matcher.get_error())
        return Matcher(matcher)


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
