"""One classifier as the front end sees it."""

import contextlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipit_model.classifiers.checkpoint import ClassifierCheckpoint
from pipit_model.classifiers.scores import LabelScores
from pipit_model.classifiers.table_input import NetworkInputs, TableInput
from pipit_model.inputs.errors import EncodingError, Fault, InputError, InputTooLargeError
from pipit_server.config.settings import ModelSettings
from pipit_server.engine.batch.messages import BatchRecipe, Floats
from pipit_server.errors import InvalidRequest, ServiceError, TooLarge
from pipit_server.service.admission.call import Call
from pipit_server.service.classify.inputs import (
    MAX_IMAGES,
    ClassifyOptions,
    Images,
    Inputs,
    Origin,
    Pixels,
    check_count,
)
from pipit_server.service.classify.parts import PartReader
from pipit_server.service.one_pass import MOST_SCORES, OnePassModel

Outputs = dict[str, NDArray[Any]]  # each with a row for each item; `_keep` lists the names

_MOST_TENSOR_SCORES = 10_000_000  # which take far less than a label with its score


@dataclass
class Classified:
    outputs: Outputs
    errors: dict[int, str] = field(default_factory=dict)  # by item
    warnings: dict[int, list[str]] = field(default_factory=dict)
    notes: Sequence[str] = ()  # about a whole file
    origins: list[Origin] = field(default_factory=list)


class ServedClassifier(OnePassModel[ClassifierCheckpoint]):
    noun = "a classifier"

    def _set_up(self) -> None:
        self._reader = PartReader(self.checkpoint)

    def recipe(self, device: str, threads: int) -> BatchRecipe[Any]:
        recipe = super().recipe(device, threads)
        is_transformer = self.checkpoint.kind == "vit"  # which takes the encoders' weight formats
        return recipe if is_transformer else recipe._replace(dtype=self.settings.classifier_dtype)

    @property
    def tasks(self) -> set[str]:
        return {"rows" if isinstance(self.checkpoint.input, TableInput) else "images"}

    @property
    def example(self) -> str:
        file = "rows.csv" if isinstance(self.checkpoint.input, TableInput) else "picture.jpg"
        return f"/classify --data-binary @{file}"

    @classmethod
    def outline(cls, settings: ModelSettings, checkpoint: ClassifierCheckpoint) -> dict[str, Any]:
        source, kind, labels = checkpoint.input, checkpoint.kind, checkpoint.labels
        takes: dict[str, Any] = {"image_shape": source.shape}
        if isinstance(source, TableInput):
            takes = {
                "columns": source.names,
                "column_details": [x.describe() for x in source.columns],
            }
        return {"kind": kind, **takes, "label_count": len(labels)}

    async def check(self, call: Call, inputs: Inputs, options: ClassifyOptions) -> None:
        """Raises InvalidRequest if the rows do not fit this model. It takes no place."""
        parts = self._reader.read(call, inputs, options, self.facts.device)
        try:
            async with call.within(options.timeout), contextlib.aclosing(parts):
                async for part, *_ in parts:
                    if options.on_error == "skip" and len(part.errors) < len(part.values):
                        return
                    part.whole()
        except InputError as error:
            raise _refusal(error) from None

    async def classify(
        self, call: Call, inputs: Inputs, options: ClassifyOptions, wanted: Collection[str] = ()
    ) -> Classified:
        """A picture takes one place in the queue, and so do all the rows of a request.

        Unless other outputs are `wanted`, it gives those of the native reply.
        """
        if isinstance(self.checkpoint.input, TableInput) == isinstance(inputs, (Images, Pixels)):
            [kind] = self.tasks
            raise InvalidRequest(f"{self.name} classifies {kind}, which this input is not", "model")
        places = len(inputs.files) if isinstance(inputs, Images) else 1
        check_count(places, MAX_IMAGES, "images")
        self.queue.reserve(call, places)
        names = wanted or ["ranked", "ranked_scores", *["logits"] * options.logits]
        kept: list[Outputs] = []
        result, done = Classified({}), 0
        parts = self._reader.read(call, inputs, options, self.facts.device)
        try:
            async with call.within(options.timeout):
                async for part, total, notes, origins in parts:
                    self._check_reply(total, options, wanted)
                    logits, scores = await self._compute(call, part, done, options)
                    for at, fault in part.errors.items():
                        result.errors[done + at] = str(fault)
                    for at, texts in part.warnings.items():
                        result.warnings[done + at] = texts
                    result.notes, done = notes, done + len(logits)
                    result.origins += origins
                    arguments = names, options.top_k, logits, scores
                    kept.append(await call.run(logits.size // 16, _keep, *arguments))
        except InputError as error:
            raise _refusal(error) from None
        finally:
            await parts.aclose()
        result.outputs = kept[0]
        if len(kept) > 1:
            result.outputs = {name: np.concatenate([x[name] for x in kept]) for name in names}
        return result

    def _check_reply(self, items: int, options: ClassifyOptions, wanted: Collection[str]) -> None:
        labels, logits = len(self.checkpoint.labels), self.checkpoint.outputs
        if wanted:
            each = labels * ("scores" in wanted) + logits * ("logits" in wanted)
            limit, advice = _MOST_TENSOR_SCORES, "ask for fewer outputs"
        else:
            each = min(options.top_k, labels) + 1 + logits * options.logits
            limit, advice = MOST_SCORES, "lower `top_k`"
        if items * each > limit:
            raise TooLarge(
                f"the reply would hold {items * each:,} scores, and the limit is {limit:,}: "
                f"send fewer items, or {advice}"
            )

    async def _compute(
        self, call: Call, part: NetworkInputs, first: int, options: ClassifyOptions
    ) -> tuple[Floats, LabelScores]:
        """`first` items came before these. One that overflows is added to the part's errors."""
        skips = options.on_error == "skip"
        ticket = self._submit(call, part.values if skips else part.whole(), is_first=not first)
        try:
            logits, scores = await ticket.result
        finally:
            self._dispatch.withdraw(ticket)
        for at in (~scores.finite).nonzero()[0].tolist():
            cause = f"has values so large that {self.name} overflows"
            if not skips:
                raise InvalidRequest(f"item {first + at + 1} {cause}")
            part.errors.setdefault(at, Fault(cause, subject="the item"))
        return logits, scores

    def _results(self, outputs: list[Floats]) -> list[tuple[Floats, LabelScores]]:
        if len(outputs) == 1:
            return [(outputs[0], self.checkpoint.score(outputs[0]))]
        # All requests are scored at once, since numpy's overhead dwarfs the work on a row or two.
        scores = self.checkpoint.score(np.concatenate(outputs))
        bounds = pairwise(accumulate(map(len, outputs), initial=0))
        return [(x, scores[slice(*rows)]) for x, rows in zip(outputs, bounds, strict=True)]


def _refusal(error: InputError) -> ServiceError:
    kind = TooLarge if isinstance(error, InputTooLargeError) else InvalidRequest
    return kind(str(error), "encoding" if isinstance(error, EncodingError) else "features")


def _keep(wanted: Collection[str], top_k: int, logits: Floats, scores: LabelScores) -> Outputs:
    """Only what the reply needs, since a model may have thousands of labels."""
    outputs: Outputs = {"logits": logits} if "logits" in wanted else {}
    if "index" in wanted:
        outputs["index"] = scores.winners
    if "scores" in wanted:
        outputs["scores"] = scores.probabilities.astype(np.float32)
    if "ranked" in wanted:  # the winner, and then the likeliest
        likeliest = (-scores.probabilities).argsort(axis=1, kind="stable")[:, :top_k]
        outputs["ranked"] = ranked = np.concatenate([scores.winners[:, None], likeliest], axis=1)
        outputs["ranked_scores"] = scores.probabilities[np.arange(len(ranked))[:, None], ranked]
    return outputs
