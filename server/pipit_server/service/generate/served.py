"""One language model as the front end sees it."""

import asyncio
import json
import time
from collections import deque
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from pipit_model.checkpoint.tensors import fingerprint
from pipit_model.decoders.checkpoint import DecoderCheckpoint
from pipit_model.kernels.definitions import PAGE_TOKENS
from pipit_model.text.chat import ChatTemplate
from pipit_server.config.settings import ModelSettings
from pipit_server.engine.decoder.messages import DecoderFacts, DecoderRecipe, StepReport
from pipit_server.engine.limits import EngineOptions, draft_options
from pipit_server.service.admission.call import Call, too_late
from pipit_server.service.admission.queue import Places
from pipit_server.service.generate import footprint
from pipit_server.service.generate.defaults import SamplingDefaults
from pipit_server.service.generate.drafts import open_draft
from pipit_server.service.generate.generation import Generation
from pipit_server.service.generate.model_of_text import TOKEN_BYTES, ModelOfText
from pipit_server.service.generate.prompts import engine_requests
from pipit_server.service.generate.replies import Replies
from pipit_server.service.generate.schema import (
    DetokenizeRequest,
    GenerateRequest,
    TextInput,
    TokenizeRequest,
)
from pipit_server.service.generate.steering import Steering
from pipit_server.service.generate.text_model import TextModel, TokenSpans
from pipit_server.service.generate.token_metrics import TokenMetrics


class ServedDecoder(ModelOfText[DecoderCheckpoint, DecoderFacts]):
    noun, has_kv_cache = "a language model", True

    def _set_up(self) -> None:
        settings, checkpoint = self.settings, self.checkpoint
        self.text, self._usable = TextModel(checkpoint, settings), deque[bytes](maxlen=1024)
        self._draft = open_draft(settings, self.text)
        self._guesses = self._right_guesses = 0
        self._defaults = SamplingDefaults(checkpoint.generation, settings.sampling)
        self._base_version = (
            fingerprint(checkpoint.base_files) if checkpoint.pairs else self.version
        )

    def recipe(self, device: str, threads: int) -> DecoderRecipe:
        settings, text = self.settings, self.text
        same = settings.model_dump(include={field.name for field in fields(EngineOptions)})
        same |= {
            "device": device,
            "threads": threads,
            "speculation": settings.speculation == "auto",
        }
        tokens = text.vocab_size, text.tokenizer.pickled, text.eos_ids
        options = EngineOptions(**same)
        return DecoderRecipe(self.checkpoint, options, self._base_version, *tokens, self._draft)

    def footprint(self, device: str) -> tuple[int, int]:
        weights = footprint.weight_bytes(self.checkpoint, device, self.settings.dtype)
        if self._draft:
            weights += footprint.weight_bytes(self._draft, device, "int4")
        adapter = self.checkpoint.pairs.parameters if self.checkpoint.pairs else 0
        return weights + TOKEN_BYTES * self.text.vocab_size, 4 * adapter

    def fit_caches(self, recipe: DecoderRecipe, device: str, room: int) -> tuple[Any, int]:
        options = replace(recipe.options, room=room)
        size = footprint.cache_bytes(recipe.checkpoint, options, device, room)
        if recipe.draft:
            size += footprint.cache_bytes(recipe.draft, draft_options(options), device, room - size)
        return recipe._replace(options=options), size

    def attach(self, facts: DecoderFacts) -> None:
        super().attach(facts)
        self.context_length = facts.limits.context_length
        self._series = TokenMetrics(self._metrics, self.name)  # a failed load leaves none

    def can_chat(self) -> bool:
        return self.text.prompter is not None

    @property
    def tasks(self) -> set[str]:
        return {"generate", "tokenize"} | ({"chat"} if self.can_chat() else set())

    @property
    def example(self) -> str:
        chat = {"messages": [{"role": "user", "content": "What is a pipit?"}], "max_tokens": 60}
        body = chat if self.can_chat() else {"prompt": "Hello, my name is", "max_tokens": 20}
        return f"/generate -d '{json.dumps(body)}'"

    @classmethod
    def outline(cls, settings: ModelSettings, checkpoint: DecoderCheckpoint) -> dict[str, Any]:
        file = Path(settings.chat_template) if settings.chat_template else None
        templates, _ = ChatTemplate.read_sources(checkpoint.tokenizer_folder, file)
        defaults = SamplingDefaults(checkpoint.generation, settings.sampling)
        caps = checkpoint.spec.context_length, settings.context_length
        return {
            "kind": "decoder",
            "chat": "default" in templates,
            "context_length": min(filter(None, caps)),
            "prompt_defaults": defaults.describe(is_chat=False),
            "chat_defaults": defaults.describe(is_chat=True),
        }

    def describe(self) -> dict[str, Any]:
        tools = {}
        if prompter := self.text.prompter:
            way = "built-in" if prompter.is_built_in else "template"
            tools = {"tool_syntax": prompter.syntax.name, "tool_prompt": way}
        return super().describe() | {
            "kernels": self.facts.kernels,
            "deterministic": self.facts.deterministic,
            "vocab_size": self.text.vocab_size,
            "chat": self.can_chat(),
            "context_length": self.context_length,
            "kv_cache_tokens": self.facts.limits.pages * PAGE_TOKENS,
            "base_version": self._base_version,
            "draft": self.settings.draft if self._draft else None,
            "draft_acceptance": self._right_guesses / self._guesses if self._guesses else None,
            **tools,
        }

    async def generate(self, call: Call, request: GenerateRequest) -> Replies:
        prompts = request.prompts or [request.prompt or ""]
        places = self.queue.reserve(call, len(prompts) * request.copies)
        size = (
            sum(map(len, prompts))
            + len(prompts) * len(request.suffix or "")
            + _chat_size(call, request)
            + len(request.begun)
            + call.body_bytes // 16
        )
        async with call.within(timeout := request.timeout):
            generations = await call.run(size, self.prepare, call, request)
        replies = self.start(call, generations, places)
        if timeout:
            later = asyncio.get_running_loop().call_later
            timer = later(call.seconds_left(timeout), replies.fail, too_late(timeout))
            call.cleanup.callback(timer.cancel)
        return replies

    def prepare(self, call: Call, request: GenerateRequest) -> list[Generation]:
        """Checks and tokenizes. This may run on another thread."""
        request, text = self._defaults.fill(request), self.text
        new_id, steering = self._dispatch.new_id, None
        fitted = list(
            engine_requests(call, request, text, self.handle, self.context_length, new_id)
        )
        if request.messages and not request.only_score:
            steering = Steering(request, fitted[0][0], text, self._usable)
        return [
            Generation(request, sent, lost, call.arrived, text.tokenizer, self._series, steering)
            for sent, lost in fitted
        ]

    def start(self, call: Call, generations: list[Generation], places: Places) -> Replies:
        replies = Replies(call, generations, places, self._dispatch, self.handle)
        replies.submit(2 * self.facts.max_running)
        return replies

    def on_report(self, report: StepReport) -> None:
        now = time.monotonic()
        self.queue.running, self.queue.kv_usage = report.running, report.kv_usage
        if report.batch_size:
            self._series.batch_size.observe(report.batch_size)
        if report.preempted:
            self._series.preemptions.inc(len(report.preempted))
        for started in report.started:
            if generation := self._dispatch.ticket(started.request_id):
                generation.note_started(started)
        for update in report.updates:
            if update.guessed:
                self._count_guesses(update.guessed, max(len(update.token_ids) - 1, 0))
            if generation := self._dispatch.ticket(update.request_id):
                generation.apply(update, now)
        self._series.count_gaps()

    def _count_guesses(self, made: int, right: int) -> None:
        self._guesses, self._right_guesses = self._guesses + made, self._right_guesses + right
        self._series.draft_tokens.inc(made)
        self._series.accepted_draft_tokens.inc(right)

    async def tokenize(self, call: Call, request: TokenizeRequest) -> TokenSpans:
        size = len(request.prompt or "") + _chat_size(call, request) + len(request.begun)
        self.admit_unless_small(call, size)
        return await call.run(size, self.text.tokenize, request, call.check)

    async def detokenize(self, call: Call, request: DetokenizeRequest) -> str:
        self.admit_unless_small(call, len(request.tokens))
        return await call.run(len(request.tokens), self.text.detokenize, request.tokens)

    def piece(self, token: int) -> str:
        return self.text.tokenizer.piece(token)


def _chat_size(call: Call, request: TextInput) -> int:
    """Roughly how many characters the prompt will have, with the template's markup and tools."""
    turns = sum(message.characters + 50 for message in request.messages or [])
    schema = call.body_bytes if turns and request.json_schema else 0
    return turns + schema + 2000 * len(request.tools)
