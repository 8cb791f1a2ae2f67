"""One classifier as the front end sees it."""

import contextlib
from collections.abc import Collection, Iterator
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipit_model.classifiers.checkpoint import ClassifierCheckpoint
from pipit_model.classifiers.scores import Scores
from pipit_model.encoders.vit_checkpoint import VitCheckpoint
from pipit_model.inputs.errors import InputError
from pipit_model.inputs.pictures import ImageInput
from pipit_model.inputs.tables import TableInput
from pipit_server.engine.batch.messages import ClassifierRecipe, EncoderFacts, EncoderRecipe
from pipit_server.engine.facts import Facts
from pipit_server.errors import InvalidRequest, TooLarge
from pipit_server.service.admission.call import Call
from pipit_server.service.classify.inputs import (
    MAX_IMAGES,
    ClassifyOptions,
    Images,
    Inputs,
    Pixels,
    check_count,
)
from pipit_server.service.classify.parts import Floats, open_parts, refusal
from pipit_server.service.one_pass import OnePassModel, encoder_recipe

Outputs = dict[str, NDArray[Any]]  # each with a row for each item; `_keep` lists the names

_DEFAULT_MAX_RUNNING = 64
_MOST_SCORES = 1_000_000
_MOST_TENSOR_SCORES = 10_000_000  # which take far less than a label with its score


class ServedClassifier(OnePassModel[ClassifierCheckpoint, Facts]):
    noun = "a classifier"

    def recipe(self, device: str, threads: int) -> ClassifierRecipe | EncoderRecipe:
        max_running = self.settings.max_running or _DEFAULT_MAX_RUNNING
        return ClassifierRecipe(
            self.checkpoint, device, self.settings.classifier_dtype, max_running
        )

    @property
    def example(self) -> str:
        file = "rows.csv" if isinstance(self.checkpoint.input, TableInput) else "picture.jpg"
        return f"/classify --data-binary @{file}"

    def describe(self) -> dict[str, Any]:
        own, kind, labels = self.checkpoint.input, self.checkpoint.kind, self.checkpoint.labels
        takes = (
            {"columns": own.names} if isinstance(own, TableInput) else {"image_shape": own.shape}
        )
        return super().describe() | {"kind": kind, **takes, "label_count": len(labels)}

    def takes(self, inputs: Inputs) -> bool:
        return isinstance(self.checkpoint.input, ImageInput) == isinstance(inputs, Images | Pixels)

    async def check(self, call: Call, inputs: Inputs, options: ClassifyOptions) -> None:
        """Raises InvalidRequest if the inputs do not fit this model. It takes no place."""
        with _refusing(inputs):
            async with call.within(options.timeout):
                parts, done = await open_parts(call, self.checkpoint, self.facts.device, inputs), 0
                while done < parts.items:
                    done += len(await parts.read(done))

    async def classify(
        self, call: Call, inputs: Inputs, options: ClassifyOptions, wanted: Collection[str] = ()
    ) -> Outputs:
        """A picture takes one place in the queue, and so do all the rows of a request.

        Unless other outputs are `wanted`, it gives those of the native reply.
        """
        if not self.takes(inputs):
            kind = "rows" if isinstance(self.checkpoint.input, TableInput) else "images"
            raise InvalidRequest(f"{self.name} classifies {kind}, which this input is not", "model")
        places = len(inputs.files) if isinstance(inputs, Images) else 1
        check_count(places, MAX_IMAGES, "images")
        self.queue.reserve(call, places)
        kept: list[Outputs] = []
        with _refusing(inputs):
            async with call.within(options.timeout):
                parts, done = await open_parts(call, self.checkpoint, self.facts.device, inputs), 0
                self._check_reply(parts.items, options, wanted)
                wanted = wanted or ["ranked", "ranked_scores", *["logits"] * options.logits]
                while done < parts.items:
                    logits, scores = await self._compute(call, await parts.read(done), done)
                    arguments = (wanted, options.top_k, logits, scores)
                    kept.append(await call.run(logits.size // 16, _keep, *arguments))
                    done += len(logits)
        if len(kept) == 1:
            return kept[0]
        return {name: np.concatenate([own[name] for own in kept]) for name in wanted}

    def _check_reply(self, items: int, options: ClassifyOptions, wanted: Collection[str]) -> None:
        labels, logits = len(self.checkpoint.labels), self.checkpoint.outputs
        if wanted:
            each = labels * ("scores" in wanted) + logits * ("logits" in wanted)
            limit, advice = _MOST_TENSOR_SCORES, "ask for fewer outputs"
        else:
            each = min(options.top_k, labels) + 1 + logits * options.logits
            limit, advice = _MOST_SCORES, "lower `top_k`"
        if items * each > limit:
            raise TooLarge(
                f"the reply would hold {items * each:,} scores, and the limit is {limit:,}: "
                f"send fewer items, or {advice}"
            )

    async def _compute(self, call: Call, values: Floats, first: int) -> tuple[Floats, Scores]:
        ticket = self._submit(call, values, is_first=first == 0)
        try:
            logits, scores = await ticket.result
        finally:
            self._dispatch.withdraw(ticket)
        if not scores.finite.all():
            number = first + int(scores.finite.argmin()) + 1
            raise InvalidRequest(f"item {number} has values so large that {self.name} overflows")
        return logits, scores

    def _results(self, outputs: list[Floats]) -> list[tuple[Floats, Scores]]:
        # Together, since for a row or two numpy's cost is all in the call.
        scores = self.checkpoint.score(np.concatenate(outputs))
        bounds = pairwise(accumulate(map(len, outputs), initial=0))
        return [(own, scores[slice(*rows)]) for own, rows in zip(outputs, bounds, strict=True)]


class ServedVit(ServedClassifier):
    """It runs on the transformers' kernels, in their weight formats."""

    checkpoint: VitCheckpoint
    facts: EncoderFacts

    def recipe(self, device: str, threads: int) -> EncoderRecipe:
        own = self.checkpoint
        return encoder_recipe(own, self.settings, device, threads, own.body.context_length)

    def describe(self) -> dict[str, Any]:
        own = {"kernels": self.facts.kernels, "deterministic": self.facts.deterministic}
        return super().describe() | own


@contextlib.contextmanager
def _refusing(inputs: Inputs) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise refusal(error, "", "images" if isinstance(inputs, Images) else "features") from None


def _keep(wanted: Collection[str], top_k: int, logits: Floats, scores: Scores) -> Outputs:
    """Only what the reply needs, since a model may have thousands of labels."""
    outputs: Outputs = {"index": scores.winners, "logits": logits}
    if "scores" in wanted:
        outputs["scores"] = scores.probabilities.astype(np.float32)
    if "ranked" in wanted:  # the winner, and then the likeliest
        likeliest = np.argsort(-scores.probabilities, axis=1, kind="stable")[:, :top_k]
        outputs["ranked"] = ranked = np.concatenate([scores.winners[:, None], likeliest], axis=1)
        outputs["ranked_scores"] = scores.probabilities[np.arange(len(ranked))[:, None], ranked]
    return {name: outputs[name] for name in wanted}
