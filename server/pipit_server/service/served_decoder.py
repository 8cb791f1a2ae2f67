"""One language model as the front end sees it."""

import pickle
import time
from functools import partial
from pathlib import Path
from typing import Any

from pipit_model.checkpoint.decoders import DecoderCheckpoint
from pipit_model.spec import PAGE_TOKENS
from pipit_server.engine.limits import EngineOptions
from pipit_server.engine.messages import DecoderFacts, DecoderRecipe
from pipit_server.engine.requests import StepReport
from pipit_server.metrics import DecoderMetrics, Metrics
from pipit_server.service.calls import INLINE_SIZE, Call
from pipit_server.service.generation import Generation
from pipit_server.service.job import Job
from pipit_server.service.orders import Extras, make_orders
from pipit_server.service.schema import DetokenizeRequest, GenerateRequest, TokenizeRequest
from pipit_server.service.served_model import ServedModel, fail_after, within
from pipit_server.service.supervisor import Supervisor
from pipit_server.service.text_model import TextModel, Tokenized
from pipit_server.settings import ModelSettings


class ServedDecoder(ServedModel[DecoderFacts]):
    kind = "decoder"

    def __init__(
        self, settings: ModelSettings, folder: Path, supervisor: Supervisor, metrics: Metrics
    ) -> None:
        super().__init__(settings, supervisor, metrics)
        self._checkpoint = checkpoint = DecoderCheckpoint.open(folder)
        self.text = TextModel(checkpoint, settings)
        self._pickled_tokenizer = pickle.dumps(self.text.tokenizer)
        self.version, self.parameters = checkpoint.version(), checkpoint.parameters

    async def load(self, device: str, threads: int, *, is_shared: bool) -> None:
        await super().load(device, threads, is_shared=is_shared)
        self._series = DecoderMetrics(self._metrics, self.name)  # a failed load leaves none

    @property
    def context_length(self) -> int:
        return self.facts.limits.context_length

    def describe(self) -> dict[str, Any]:
        return super().describe() | {
            "kernels": self.facts.kernels,
            "deterministic": self.facts.deterministic,
            "vocab_size": self.text.vocab_size,
            "chat": self.text.template is not None,
            "context_length": self.context_length,
            "kv_cache_tokens": self.facts.limits.pages * PAGE_TOKENS,
        }

    async def generate(
        self, call: Call, request: GenerateRequest, extras: Extras | None = None
    ) -> Job:
        """Whatever is unfinished when the call ends is cancelled."""
        extras, defaults = extras or Extras(), self.settings.sampling
        if unset := defaults.model_fields_set - request.model_fields_set:
            request = request.model_copy(update={name: getattr(defaults, name) for name in unset})
        prompts = request.prompts or [request.prompt or ""]
        places = self._admission.reserve(call, len(prompts) * extras.copies)
        arguments = self.text, self.context_length, request, extras, self._supervisor.new_id
        work = partial(make_orders, *arguments, cache_salt=call.caller.encode(), check=call.check)
        size = sum(map(len, prompts)) + _chat_size(request) + call.body_bytes // 16
        async with within(call, request.timeout):
            orders = await call.run(size, work)

        def retire(generation: Generation) -> None:
            self._dispatch.withdraw(generation, engine_is_done=generation.engine_is_done)
            places.release(1)
            if generation.summary:
                call.replies.append(generation.summary)

        job = Job(partial(self._supervisor.submit, self._handle), retire)
        call.cleanup.callback(job.cancel)
        for order in orders:
            job.add(
                Generation(order, call.arrived, self.text.tokenizer, self._series, job.note_change)
            )
        job.start(2 * self._max_running)
        fail_after(call, request.timeout, job.fail)
        return job

    async def tokenize(self, call: Call, request: TokenizeRequest) -> Tokenized:
        size = len(request.prompt or "") + _chat_size(request)
        self._admit_unless_small(call, size)
        return await call.run(size, self.text.tokenize, request, call.check)

    async def detokenize(self, call: Call, request: DetokenizeRequest) -> str:
        self._admit_unless_small(call, len(request.tokens))
        return await call.run(len(request.tokens), self.text.detokenize, request.tokens)

    def _admit_unless_small(self, call: Call, size: int) -> None:
        """What is done on the spot never waits, and so needs no place."""
        if size > INLINE_SIZE:
            self._admission.reserve(call)

    @property
    def _max_running(self) -> int:
        return self.facts.limits.max_running

    def _recipe(self, device: str, threads: int) -> DecoderRecipe:
        own, text = self.settings, self.text
        options = EngineOptions(
            device=device,
            threads=threads,
            dtype=own.dtype,
            max_running=own.max_running,
            step_tokens=own.step_tokens,
            kv_cache_tokens=own.kv_cache_tokens,
            context_length=own.context_length,
            deterministic=own.deterministic,
            speculation=own.speculation == "auto",
        )
        return DecoderRecipe(
            self._checkpoint,
            options,
            text.vocab_size,
            self.version,
            self._pickled_tokenizer,
            text.eos_ids,
        )

    def _on_report(self, report: StepReport) -> None:
        now = time.monotonic()
        self._admission.running, self._admission.kv_usage = report.running, report.kv_usage
        if report.batch_size:
            self._series.batch_size.observe(report.batch_size)
        if report.preemptions:
            self._series.preemptions.inc(report.preemptions)
        for started in report.started:
            if generation := self._dispatch.ticket(started.request_id):
                generation.note_started(started)
        for update in report.updates:
            if generation := self._dispatch.ticket(update.request_id):
                generation.apply(update, now)


def _chat_size(request: GenerateRequest | TokenizeRequest) -> int:
    """Each message also costs a turn of the template."""
    return sum(len(message.content) + 50 for message in request.messages or [])
