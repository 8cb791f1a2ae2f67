"""One embedding model, reranker or text classifier, as the front end sees it."""

import json
import reprlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipit_model.checkpoint.source import locate
from pipit_model.encoders.checkpoint import EncoderCheckpoint
from pipit_model.encoders.text_reader import Item, ItemError, Known, Reading, TextReader
from pipit_model.tokenizer import TextError
from pipit_server.config.settings import ModelSettings
from pipit_server.engine.batch.messages import EncoderRecipe, Floats
from pipit_server.errors import InvalidRequest
from pipit_server.metrics import Metrics
from pipit_server.service.admission.call import INLINE_SIZE, Call
from pipit_server.service.embed.schema import TextOptions
from pipit_server.service.one_pass import OnePassModel, Ticket, encoder_recipe
from pipit_server.supervisor.dispatch import Dispatch

# A request is tokenized a part at a time, only so far ahead that the engine's batches are full.
_PARTS_AHEAD = 3
_CHARACTERS_A_TOKEN = 6
_ITEM_OVERHEAD = 30  # in characters
_EXAMPLES = {
    "embedding": ("/embed", {"inputs": "Pipits nest on the ground."}),
    "reranker": ("/rerank", {"query": "What do pipits eat?", "texts": ["Insects.", "It rained."]}),
    "text-classifier": ("/classify", {"texts": ["What a lovely bird!"]}),
}


class Encoded(NamedTuple):
    values: Floats  # [N, ...]
    truncated: NDArray[np.bool_]  # [N]
    tokens: int  # that the model read


class ServedEncoder(OnePassModel[EncoderCheckpoint]):
    noun = "an encoder"

    def __init__(
        self,
        settings: ModelSettings,
        checkpoint: EncoderCheckpoint,
        dispatch: Dispatch,
        metrics: Metrics,
    ) -> None:
        super().__init__(settings, checkpoint, dispatch, metrics)
        named = locate(settings.tokenizer, None) if settings.tokenizer else None
        folder = named or checkpoint.chain.body_folder
        self._reader = TextReader(checkpoint, folder, settings.context_length)
        self.context_length = self._reader.limit
        self.dimensions = min(checkpoint.outputs, checkpoint.chain.dimensions or checkpoint.outputs)

    def recipe(self, device: str, threads: int) -> EncoderRecipe:
        return encoder_recipe(self.checkpoint, self.settings, device, threads, self.context_length)

    @property
    def example(self) -> str:
        path, body = _EXAMPLES[self.checkpoint.kind]
        return f"{path} -d '{json.dumps(body)}'"

    def describe(self) -> dict[str, Any]:
        labels = self.checkpoint.labels
        return super().describe() | {
            "kind": self.checkpoint.kind,
            "context_length": self.context_length,
            "prompt_names": list(self.checkpoint.chain.prompts),
            **({"label_count": len(labels)} if labels else {"dimensions": self.dimensions}),
            **({"text_column": column} if (column := self.checkpoint.text_column) else {}),
        }

    async def encode(
        self,
        call: Call,
        items: Sequence[Item],
        options: TextOptions,
        param: str,
        *,
        finish: Callable[[Floats], Floats] = lambda outputs: outputs,
        width: int | None = None,
        second_limit: int | None = None,
        errors: dict[int, str] | None = None,
    ) -> Encoded:
        """The model's outputs, each part through `finish` to `width`. They take one place.

        Given `errors`, a bad item is noted there, and does not fail the others.
        """
        direction = (options.truncation_direction or "").lower()
        from_left = direction == "left" if direction else self._reader.cuts_from_left
        how = Reading(self._prompt(options.prompt_name), options.truncate, from_left, second_limit)
        self.queue.reserve(call)
        width = width or self.checkpoint.outputs
        values, truncated = np.empty((len(items), width), np.float32), np.zeros(len(items), bool)
        sent: deque[tuple[slice, Ticket]] = deque()
        known: Known = {}
        tokens = 0

        async def receive() -> None:
            part, ticket = sent[0]
            outputs = await ticket.result
            for at in np.flatnonzero(~np.isfinite(outputs).all(axis=1)).tolist():
                cause = f"makes {self.name} overflow in {self.facts.dtype}"
                cause += ", or its weights are not finite"
                if errors is None:
                    raise InvalidRequest(f"`{param}[{part.start + at}]` {cause}", param)
                errors[part.start + at] = f"the text {cause}"
            values[part] = finish(outputs if errors is None else np.nan_to_num(outputs))
            sent.popleft()

        try:
            async with call.within(options.timeout):
                for part, size in self._parts(items):
                    try:
                        skipped: dict[int, str] | None = None if errors is None else {}
                        arguments = items[part], how, known, call.check, skipped
                        texts, cut = await call.run(size, self._reader.read, *arguments)
                    except TextError as error:
                        at = f"[{part.start + error.item}]" if isinstance(error, ItemError) else ""
                        raise InvalidRequest(f"`{param}{at}`: {error}", param) from None
                    if errors is not None and skipped:
                        errors |= {part.start + at: cause for at, cause in skipped.items()}
                    truncated[part][cut], tokens = True, tokens + texts.tokens.shape[1]
                    sent.append((part, self._submit(call, texts, is_first=not part.start)))
                    if len(sent) > _PARTS_AHEAD:
                        await receive()
                while sent:
                    await receive()
        finally:
            for _, ticket in sent:
                self._dispatch.withdraw(ticket)
        self._metrics.prompt_tokens.labels(self.name).inc(tokens)
        self._metrics.truncated_texts.labels(self.name).inc(int(truncated.sum()))
        return Encoded(values, truncated, tokens)

    def _prompt(self, name: str | None) -> str:
        chain = self.checkpoint.chain
        if name is not None and name not in chain.prompts:
            raise InvalidRequest(
                f"{self.name} has no prompt named {reprlib.repr(name)}; it has "
                + (", ".join(chain.prompts) or "none, so put any prefix into the text"),
                "prompt_name",
            )
        return chain.default_prompt if name is None else chain.prompts[name]

    def _parts(self, items: Sequence[Item]) -> Iterator[tuple[slice, int]]:
        """Each with its size in characters. The first is short, so that the engine starts soon."""
        start, size, room, query = 0, 0, INLINE_SIZE // 2, None
        for end, item in enumerate(items, 1):
            first, *second = [item] if isinstance(item, str) else item
            is_known = bool(second) and first is query  # and so is not tokenized again
            size += min(len(first), self.context_length) if is_known else len(first)
            size, query = size + _ITEM_OVERHEAD + sum(map(len, second)), second and first
            if size >= room or end == len(items):
                yield slice(start, end), size
                start, size, room = end, 0, _CHARACTERS_A_TOKEN * self.facts.room
