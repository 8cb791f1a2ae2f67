"""Pipit without a server: the service's checks and text handling, over an engine of one's own."""

import contextlib
import itertools
import os
import pickle
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Unpack

from tqdm.auto import tqdm

from pipit_client import (
    Completion,
    GenerateOptions,
    InvalidRequest,
    ScoredToken,
    Timing,
    TokenLogprobs,
    Usage,
)
from pipit_client.errors import error_class
from pipit_client.options import Chat, Prompt, generate_fields, plain, text_fields
from pipit_model.checkpoint.decoders import DecoderCheckpoint
from pipit_model.checkpoint.source import locate
from pipit_model.classifiers.checkpoint import is_classifier
from pipit_server.engine.grammars.gate import GrammarGate
from pipit_server.engine.grammars.processes import Launcher
from pipit_server.engine.limits import EngineOptions
from pipit_server.engine.loading import load_engine
from pipit_server.metrics import DecoderMetrics, Metrics
from pipit_server.options import Dtype
from pipit_server.service.errors import ServiceError
from pipit_server.service.generation import Generation, Order
from pipit_server.service.orders import Extras, make_orders
from pipit_server.service.schema import DetokenizeRequest, GenerateRequest, TokenizeRequest
from pipit_server.service.text_model import TextModel
from pipit_server.settings import SettingsError, load_settings

_INTERRUPT_SECONDS = 0.1  # how long Ctrl+C may wait while a grammar compiles


class LanguageModel:
    """A hub id or a folder, loaded in this process. It gives the tokens that the server would.

    The other arguments are the flags of `pipit serve`. Calls from several threads take turns.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        device: Literal["auto", "cpu", "cuda"] = "auto",
        dtype: Dtype = "auto",
        threads: int | None = None,
        max_running: int | None = None,
        kv_cache_tokens: int | None = None,
        context_length: int | None = None,
        deterministic: bool = False,
        tokenizer: str | None = None,
        chat_template: str | None = None,
    ) -> None:
        for_engine: dict[str, Any] = {
            "device": device,
            "dtype": dtype,
            "threads": threads,
            "max_running": max_running,
            "kv_cache_tokens": kv_cache_tokens,
            "context_length": context_length,
            "deterministic": deterministic,
        }
        flags = for_engine | {"tokenizer": tokenizer, "chat_template": chat_template}
        try:
            [settings] = load_settings([os.fspath(source)], flags, {}).models
        except SettingsError as error:
            raise ValueError(str(error)) from None
        folder = locate(settings.source)
        if is_classifier(folder):
            raise ValueError(f"{settings.name} is a classifier, not a language model")
        checkpoint = DecoderCheckpoint.open(folder)
        self._name, self._version = settings.name, checkpoint.version()
        self._text = text = TextModel(checkpoint, settings)
        self._engine, _ = load_engine(
            checkpoint,
            EngineOptions(**for_engine),
            drawable=self._text.vocab_size,
            version=self._version,
        )
        self._has_news = threading.Event()
        launcher = Launcher(lambda: pickle.dumps(text.tokenizer), text.eos_ids)
        self._gate = GrammarGate(self._engine, launcher, self._has_news.set)
        self._metrics = DecoderMetrics(Metrics(), self._name)  # a Generation needs them
        self._ids, self._turn = itertools.count(), threading.Lock()

    def generate(
        self,
        prompts: str | Iterable[Prompt | Chat],
        *,
        progress: bool = True,
        **options: Unpack[GenerateOptions],
    ) -> list[Completion]:
        """One reply for each prompt, in order. A prompt is text, token ids or a chat.

        They run in batches, and each gets the reply that it would get alone. All are checked
        before any runs. `progress` shows a bar on standard error.
        """
        listed = [prompts] if isinstance(prompts, str) else list(prompts)
        orders = [self._order(at, prompt, options) for at, prompt in enumerate(listed)]
        with (
            self._turn,
            tqdm(total=len(orders), unit="prompt", disable=not progress) as bar,
            _holding_interrupts() as deliver_interrupt,
            _client_errors(),
        ):
            return self._run(orders, bar, deliver_interrupt)

    def tokenize(self, prompt: str | Chat) -> list[int]:
        with _client_errors():
            return self._text.tokenize(TokenizeRequest.parse(text_fields(prompt))).ids

    def detokenize(self, tokens: Sequence[int]) -> str:
        with _client_errors():
            return self._text.detokenize(DetokenizeRequest.parse({"tokens": plain(tokens)}).tokens)

    def _order(self, at: int, prompt: Prompt | Chat, options: Mapping[str, Any]) -> Order:
        if isinstance(prompt, int | Mapping):
            raise InvalidRequest(
                "`prompts` is a list of prompts: put one chat or list of ids in []"
            )
        with _client_errors(f"prompts[{at}]: "):
            request = GenerateRequest.parse(generate_fields(prompt, None, options))
            context = self._engine.limits.context_length
            return make_orders(
                self._text, context, request, Extras(), self._ids.__next__, cache_salt=b""
            )[0]

    def _run(
        self, orders: list[Order], bar: "tqdm[Any]", deliver_interrupt: Callable[[], None]
    ) -> list[Completion]:
        waiting, start, tokens = deque(orders), time.monotonic(), 0
        live: dict[int, Generation] = {}
        done: dict[int, Completion] = {}
        try:
            while waiting or live:
                # Only as many as keep the batch full, since each costs every step a little.
                while waiting and len(live) < 2 * self._engine.limits.max_running:
                    generation = self._begin(waiting.popleft(), start)
                    live[generation.id] = generation
                for generation in self._step(live):
                    done[generation.id] = reply = self._completion(generation)
                    tokens += len(reply.token_ids)
                    bar.set_postfix_str(
                        f"{tokens / (time.monotonic() - start):.0f} tokens/s", False
                    )
                    bar.update()
                deliver_interrupt()
        finally:
            for request_id in live:
                self._gate.abort(request_id)
        return [done[order.request.id] for order in orders]

    def _begin(self, order: Order, start: float) -> Generation:
        self._gate.add(order.request)
        return Generation(order, start, self._text.tokenizer, self._metrics, lambda _: None)

    def _step(self, live: dict[int, Generation]) -> list[Generation]:
        """Those that have finished, which leave `live`."""
        if not self._gate.has_work:
            self._has_news.wait(_INTERRUPT_SECONDS)
        self._has_news.clear()
        report, finished = self._gate.step(), []
        for started in report.started:
            live[started.request_id].note_started(started)
        for update in report.updates:
            generation = live[update.request_id]
            generation.apply(update, time.monotonic())
            if generation.error:
                raise generation.error
            if generation.summary:
                self._gate.abort(generation.id)  # it knows nothing of stop strings
                finished.append(live.pop(generation.id))
        return finished

    def _completion(self, generation: Generation) -> Completion:
        _, text, tokens, _, end = generation.take(0)
        assert end is not None
        piece = self._text.tokenizer.piece
        logprobs = [
            TokenLogprobs(
                token.id,
                piece(token.id),
                token.logprobs.chosen,
                [ScoredToken(rival, piece(rival), score) for rival, score in token.logprobs.top],
            )
            for token in tokens
            if token.logprobs
        ]
        seconds = (end.queue_seconds, end.first_token_seconds, end.total_seconds)
        return Completion(
            text,
            [token.id for token in tokens],
            logprobs,
            end.finish_reason,
            end.seed,
            Usage(end.prompt_tokens, len(tokens), end.cached_tokens, end.truncated_tokens),
            Timing(*(round(1000 * own, 2) for own in seconds)),
            str(generation.id),
            self._name,
            self._version,
        )


@contextlib.contextmanager
def _client_errors(place: str = "") -> Iterator[None]:
    """A script gets the same exceptions whether or not it goes through a server."""
    try:
        yield
    except ServiceError as error:
        raise error_class(error.type)(place + error.message, error.param) from None


@contextlib.contextmanager
def _holding_interrupts() -> Iterator[Callable[[], None]]:
    """Ctrl+C waits for the function that this yields.

    In the middle of a step it would cost the prefix cache.
    """
    usual = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(usual):
        yield lambda: None
        return
    held: list[Any] = []

    def deliver() -> None:
        while held:
            usual(*held.pop())

    signal.signal(signal.SIGINT, lambda *arguments: held.append(arguments))
    try:
        yield deliver
    finally:
        signal.signal(signal.SIGINT, usual)
        deliver()
