"""A decoder without a server. Its steps run in the caller's own thread."""

import contextlib
import os
import time
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Unpack

from tqdm.auto import tqdm

from pipit_client import Completion, GenerateOptions, InvalidRequest, Model, Stream
from pipit_client.options import Chat, Prompt, generate_fields, plain, text_fields
from pipit_client.results import read_completion, read_model
from pipit_server.config.options import Dtype
from pipit_server.library.host import Host, client_errors
from pipit_server.service.admission.call import Call
from pipit_server.service.generate.native import render
from pipit_server.service.generate.schema import DetokenizeRequest, GenerateRequest, TokenizeRequest
from pipit_server.service.generate.served import ServedDecoder

_INTERRUPT_SECONDS = 0.1  # how long Ctrl+C may wait while a grammar compiles


class LanguageModel:
    """A hub id or a folder, loaded in this process. It gives the tokens that the server would.

    The other arguments are `pipit serve`'s flags for a model. Calls from threads take turns.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        device: Literal["auto", "cpu", "cuda"] = "auto",
        dtype: Dtype = "auto",
        draft: str | os.PathLike[str] | None = None,
        threads: int | None = None,
        max_running: int | None = None,
        kv_cache_tokens: int | None = None,
        context_length: int | None = None,
        deterministic: bool = False,
        tokenizer: str | None = None,
        chat_template: str | None = None,
        tool_syntax: str = "auto",
        **flags: Any,
    ) -> None:
        flags |= {
            "device": device,
            "dtype": dtype,
            "draft": draft,
            "threads": threads,
            "max_running": max_running,
            "kv_cache_tokens": kv_cache_tokens,
            "context_length": context_length,
            "deterministic": deterministic,
            "tokenizer": tokenizer,
            "chat_template": chat_template,
            "tool_syntax": tool_syntax,
        }
        self._host = Host(source, flags, ServedDecoder)
        self._model = self._host.model

    def generate(
        self,
        prompts: str | Iterable[Prompt | Chat],
        *,
        progress: bool = True,
        per_prompt: Iterable[GenerateOptions] | None = None,
        **options: Unpack[GenerateOptions],
    ) -> list[Completion]:
        """One reply for each prompt, in order. A prompt is text, token ids or a chat.

        They run in batches, and each gets the reply that it would get alone. All are checked
        before any runs. `progress` shows a bar on standard error.

        `per_prompt` has options for each prompt, which beat the shared ones.
        """
        model, call, requests, generations = self._model, Call("library", "generate", {}), [], []
        listed = [prompts] if isinstance(prompts, str) else list(prompts)
        extras: list[Any] = [{}] * len(listed) if per_prompt is None else list(per_prompt)
        if len(extras) != len(listed) or not all(isinstance(each, Mapping) for each in extras):
            cause = f"must hold a dict of options for each of the {len(listed)} prompts"
            raise InvalidRequest(f"`per_prompt` {cause}", "per_prompt")
        for at, (prompt, extra) in enumerate(zip(listed, extras, strict=True)):
            if isinstance(prompt, int | Mapping):
                hint = "put one chat or list of ids in []"
                raise InvalidRequest(f"`prompts` is a list of prompts: {hint}")
            with client_errors(f"prompts[{at}]: "):
                requests.append(
                    GenerateRequest.parse(generate_fields(prompt, None, {**options, **extra}))
                )
                generations += model.prepare(call, requests[-1])
        bar = tqdm(total=len(generations), unit="prompt", disable=not progress)
        with bar, self._host.turn, client_errors(), contextlib.closing(call.cleanup):
            call.cleanup.callback(self._host.step, 0)  # last, to end whatever was cancelled
            replies = model.start(call, generations, model.queue.reserve(call, len(generations)))
            start, tokens = time.monotonic(), 0
            while not replies.is_over:
                seen = len(call.replies)
                self._host.step(_INTERRUPT_SECONDS)
                for usage in call.replies[seen:]:
                    tokens += usage.completion_tokens
                    rate = tokens / (time.monotonic() - start)
                    bar.set_postfix_str(f"{rate:.0f} tokens/s", refresh=False)
                    bar.update()
            fields = [
                render(call, model, requests[delta.reply], delta) for delta in replies.whole()
            ]
        return [replace(read_completion(one), id=f"{call.id}-{n}") for n, one in enumerate(fields)]

    def stream(self, prompt: Prompt | Chat, **options: Unpack[GenerateOptions]) -> Stream:
        """One reply as it grows, as `Client.stream` gives it. Reading it runs the steps."""
        return Stream(self._events(generate_fields(prompt, None, options)))

    def describe(self) -> Model:
        """As `Client.models` would."""
        return read_model(self._model.describe())

    def tokenize(
        self, prompt: str | Chat, *, json_schema: Mapping[str, Any] | None = None
    ) -> list[int]:
        """The ids alone, which `Client.tokenize` gives as `tokens`."""
        with client_errors():
            request = TokenizeRequest.parse(text_fields(prompt, json_schema=json_schema))
            return self._model.text.tokenize(request).ids

    def detokenize(self, tokens: Sequence[int]) -> str:
        with client_errors():
            request = DetokenizeRequest.parse({"tokens": plain(tokens)})
            return self._model.text.detokenize(request.tokens)

    def _events(self, fields: dict[str, Any]) -> Generator[Mapping[str, Any], None, None]:
        model, host, call = self._model, self._host, Call("library", "generate", {})
        try:
            with client_errors():
                request = GenerateRequest.parse(fields | {"stream": True})
                with host.turn:
                    generations = model.prepare(call, request)
                    replies = model.start(call, generations, model.queue.reserve(call))
                is_over = False
                while not is_over:
                    with host.turn:
                        host.step(0 if replies.is_over else _INTERRUPT_SECONDS)
                        deltas, is_over = replies.take(), replies.is_over
                    yield from (render(call, model, request, delta) for delta in deltas)
                replies.raise_if_failed()
        finally:
            with host.turn:
                call.cleanup.close()
