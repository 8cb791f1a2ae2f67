"""One language model as the front end sees it."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

from pipit_model.checkpoint.decoders import DecoderCheckpoint
from pipit_model.spec import PAGE_TOKENS
from pipit_server.engine.limits import EngineOptions
from pipit_server.engine.messages import DecoderFacts, DecoderRecipe
from pipit_server.engine.requests import StepReport
from pipit_server.metrics import DecoderMetrics, Metrics
from pipit_server.service.admission import Admission
from pipit_server.service.calls import Call
from pipit_server.service.errors import DeadlineExceeded
from pipit_server.service.generation import Generation
from pipit_server.service.job import Job
from pipit_server.service.orders import Extras, make_orders
from pipit_server.service.schema import DetokenizeRequest, GenerateRequest, TokenizeRequest
from pipit_server.service.supervisor import Supervisor
from pipit_server.service.text_model import TextModel, Tokenized
from pipit_server.settings import ModelSettings

T = TypeVar("T")

# Up to so many characters or ids, the work is quicker than a trip to another thread.
_INLINE_SIZE = 2000


class ServedDecoder:
    kind = "decoder"
    # Set by `load`, once the worker has the model.
    facts: DecoderFacts
    loaded_at: int  # Unix time
    _handle: int
    _admission: Admission

    def __init__(
        self, settings: ModelSettings, folder: Path, supervisor: Supervisor, metrics: Metrics
    ) -> None:
        """Reads files, so not on the event loop."""
        self.settings, self.name = settings, settings.name
        self._checkpoint = DecoderCheckpoint.open(folder)
        self.text = TextModel(self._checkpoint, settings)
        self.version = self._checkpoint.version()
        self._supervisor, self._all_metrics = supervisor, metrics
        self._metrics = DecoderMetrics(metrics, self.name)

    async def load(self, options: EngineOptions) -> Self:
        text = self.text
        recipe = DecoderRecipe(
            self._checkpoint,
            options,
            text.vocab_size,
            self.version,
            text.tokenizer.folder,
            text.eos_ids,
        )
        self._handle, self.facts = await self._supervisor.load(recipe, self._on_report, self._reset)
        self._admission = Admission(
            self.name, self.facts.limits.max_running, self.settings.max_waiting, self._all_metrics
        )
        self.loaded_at = int(time.time())
        return self

    @property
    def context_length(self) -> int:
        return self.facts.limits.context_length

    def describe(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "kind": self.kind,
            "source": self.settings.source,
            "version": self.version,
            "parameters": self._checkpoint.parameters,
            "dtype": self.facts.dtype,
            "kernels": self.facts.kernels,
            "deterministic": self.facts.deterministic,
            "vocab_size": self.text.vocab_size,
            "chat": self.text.template is not None,
            "context_length": self.context_length,
            "kv_cache_tokens": self.facts.limits.pages * PAGE_TOKENS,
            "max_running": self._admission.max_running,
            "max_waiting": self._admission.max_waiting,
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
        orders = await _run_by_size(
            sum(map(len, prompts)) + _chat_size(request),
            partial(
                make_orders,
                self.text,
                self.context_length,
                request,
                extras,
                self._supervisor.new_id,
            ),
        )

        def retire(generation: Generation) -> None:
            self._supervisor.withdraw(generation, engine_is_done=generation.engine_is_done)
            places.release(1)

        job = Job(retire)
        call.cleanup.callback(job.cancel)
        for order in orders:
            generation = Generation(
                order, call.arrived, self.text.tokenizer, self._metrics, job.note_change
            )
            job.add(generation)
            self._supervisor.submit(self._handle, generation)
        if request.timeout is not None:
            late = DeadlineExceeded(f"not finished within its `timeout` of {request.timeout:g} s")
            left = call.arrived + request.timeout - time.monotonic()
            call.cleanup.callback(
                asyncio.get_running_loop().call_later(left, job.fail, late).cancel
            )
        return job

    async def tokenize(self, request: TokenizeRequest) -> Tokenized:
        size = len(request.prompt or "") + _chat_size(request)
        return await _run_by_size(size, partial(self.text.tokenize, request))

    async def detokenize(self, request: DetokenizeRequest) -> str:
        return await _run_by_size(
            len(request.tokens), partial(self.text.detokenize, request.tokens)
        )

    def _on_report(self, report: StepReport) -> None:
        now = time.monotonic()
        self._admission.running = report.running
        self._metrics.kv_usage.set(report.kv_usage)
        if report.batch_size:
            self._metrics.batch_size.observe(report.batch_size)
        if report.preemptions:
            self._metrics.preemptions.inc(report.preemptions)
        for started in report.started:
            if generation := self._supervisor.ticket(started.request_id):
                generation.note_started(started)
        for update in report.updates:
            if generation := self._supervisor.ticket(update.request_id):
                generation.apply(update, now)

    def _reset(self) -> None:
        self._on_report(StepReport([], [], batch_size=0, preemptions=0, running=0, kv_usage=0))


def _chat_size(request: GenerateRequest | TokenizeRequest) -> int:
    """Each message also costs a turn of the template."""
    return sum(len(message.content) + 50 for message in request.messages or [])


async def _run_by_size(size: int, work: Callable[[], T]) -> T:
    return work() if size <= _INLINE_SIZE else await asyncio.to_thread(work)
