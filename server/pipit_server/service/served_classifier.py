"""One classifier as the front end sees it."""

import asyncio
from collections import defaultdict
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipit_model.classifiers.checkpoint import ClassifierCheckpoint
from pipit_model.classifiers.errors import InputError, InputTooLargeError
from pipit_model.classifiers.images import ImageInput
from pipit_model.classifiers.scores import Scores
from pipit_model.classifiers.tables import TableInput
from pipit_server.engine.messages import ClassifierRecipe, ModelFacts
from pipit_server.engine.requests import ClassifierReport, ClassifierRequest
from pipit_server.metrics import Metrics
from pipit_server.service.calls import Call
from pipit_server.service.classify_inputs import (
    MAX_IMAGES,
    MAX_ROWS,
    ClassifyOptions,
    Images,
    Inputs,
    Pixels,
    Rows,
    Tables,
    image_bytes,
)
from pipit_server.service.errors import InvalidRequest, ServiceError, TooLarge
from pipit_server.service.served_model import (
    ServedModel,
    fail_after,
    run_by_size,
    time_left,
    too_late,
)
from pipit_server.service.supervisor import Supervisor
from pipit_server.settings import ModelSettings

Floats = NDArray[np.float32]

_DEFAULT_MAX_RUNNING = 64
_DECODES_PER_CALLER = 8  # in the threads' queue, which is all that another caller waits behind


class Classified(NamedTuple):
    model: "ServedClassifier"
    logits: Floats  # [N, outputs]
    scores: Scores


@dataclass
class _Ticket:
    id: int
    call: Call
    inputs: Floats
    result: asyncio.Future[Classified] = field(default_factory=asyncio.Future)

    def engine_request(self) -> ClassifierRequest:
        return ClassifierRequest(self.id, self.inputs, self.call.caller)

    def fail(self, error: ServiceError) -> None:
        if not self.result.done():
            self.result.set_exception(error)


class ServedClassifier(ServedModel[ModelFacts]):
    def __init__(
        self,
        settings: ModelSettings,
        folder: Path,
        supervisor: Supervisor,
        metrics: Metrics,
        image_threads: Executor,
    ) -> None:
        super().__init__(settings, supervisor, metrics)
        self.checkpoint = checkpoint = ClassifierCheckpoint.open(folder)
        self.kind, self.parameters = checkpoint.kind, checkpoint.parameters
        self.version = checkpoint.version()
        self._image_threads = image_threads
        self._decodes = defaultdict[str, asyncio.Semaphore](
            lambda: asyncio.Semaphore(_DECODES_PER_CALLER)
        )

    def describe(self) -> dict[str, Any]:
        own = self.checkpoint.input
        takes = (
            {"columns": own.names} if isinstance(own, TableInput) else {"image_shape": own.shape}
        )
        return super().describe() | takes | {"label_count": len(self.checkpoint.labels)}

    def takes(self, inputs: Inputs) -> bool:
        return isinstance(self.checkpoint.input, ImageInput) == isinstance(inputs, Images | Pixels)

    async def classify(self, call: Call, inputs: Inputs, options: ClassifyOptions) -> Classified:
        """A picture takes one place in the queue, and so do all the rows of a request."""
        is_images = isinstance(inputs, Images)
        count = len(inputs.files) if isinstance(inputs, Images) else 1
        _check_count(count, MAX_IMAGES, "images")
        self._admission.reserve(call, count)
        try:
            async with asyncio.timeout(time_left(call, options.timeout)):
                values = await self._prepare(inputs, call.caller)
        except TimeoutError:
            raise too_late(options.timeout) from None
        except InputError as error:
            raise _refusal(error, "", "images" if is_images else "features") from None
        ticket = _Ticket(self._supervisor.new_id(), call, values)
        self._supervisor.submit(self._handle, ticket)
        call.cleanup.callback(self._dispatch.withdraw, ticket)
        fail_after(call, options.timeout, ticket.fail)
        result = await ticket.result
        if not result.scores.finite.all():
            number = int(result.scores.finite.argmin()) + 1
            raise InvalidRequest(f"item {number} has values so large that {self.name} overflows")
        return result

    async def _prepare(self, inputs: Inputs, caller: str) -> Floats:
        match self.checkpoint.input, inputs:
            case TableInput() as table, Rows(rows):
                _check_count(len(rows), MAX_ROWS, "rows")
                return await run_by_size(len(rows) * len(table.names), partial(table.encode, rows))
            case TableInput() as table, Tables(files):
                return await run_by_size(sum(map(len, files)), partial(_read_tables, table, files))
            case ImageInput() as image, Pixels(values):
                return await run_by_size(values.size, partial(image.check_tensor, values))
            case ImageInput() as image, Images(pictures):
                # One after another, so that requests take turns on the few threads.
                decode = partial(asyncio.get_running_loop().run_in_executor, self._image_threads)
                decoded = []
                for file in enumerate(pictures):
                    async with self._decodes[caller]:
                        decoded.append(await decode(_decode, image, *file))
                return np.stack(decoded)
        wanted = "rows" if isinstance(self.checkpoint.input, TableInput) else "images"
        raise InvalidRequest(f"{self.name} classifies {wanted}, which this input is not", "model")

    @property
    def _max_running(self) -> int:
        return self.settings.max_running or _DEFAULT_MAX_RUNNING

    def _recipe(self, device: str, threads: int) -> ClassifierRecipe:
        dtype = self.settings.classifier_dtype
        return ClassifierRecipe(self.checkpoint, device, dtype, self._max_running)

    def _on_report(self, report: ClassifierReport) -> None:
        self._admission.running = report.running
        if report.batch_size:
            self._metrics.batch_size.labels(self.name).observe(report.batch_size)
        for request_id in report.started:
            if ticket := self._dispatch.ticket(request_id):
                self._metrics.queue.labels(self.name).observe(report.at - ticket.call.arrived)
        if not report.results:
            return
        # Together, since for a row or two numpy's cost is all in the call.
        scores = self.checkpoint.score(np.concatenate([logits for _, logits in report.results]))
        end = 0
        for request_id, logits in report.results:
            start, end = end, end + len(logits)
            if (ticket := self._dispatch.ticket(request_id)) and not ticket.result.done():
                self._dispatch.withdraw(ticket, engine_is_done=True)
                ticket.result.set_result(Classified(self, logits, scores[start:end]))


def _check_count(count: int, limit: int, things: str) -> None:
    if count == 0:
        raise InvalidRequest(f"there are no {things} to classify")
    if count > limit:
        raise TooLarge(f"the request has {count:,} {things}; the limit is {limit:,}")


def _read_tables(table: TableInput, files: list[bytes]) -> Floats:
    values = np.concatenate([table.read_csv(data) for data in files])
    _check_count(len(values), MAX_ROWS, "rows")
    return values


def _decode(image: ImageInput, index: int, file: bytes | str) -> Floats:
    try:
        return image.decode(image_bytes(file))
    except (InputError, InvalidRequest) as error:
        raise _refusal(error, f"image {index + 1}: ", "images") from None


def _refusal(error: Exception, place: str, param: str) -> ServiceError:
    kind = TooLarge if isinstance(error, InputTooLargeError) else InvalidRequest
    return kind(f"{place}{error}", param)
