"""One embedding model, reranker, or classifier of texts or tokens, as the front end sees it."""

import json
import reprlib
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipit_model.checkpoint.source import locate
from pipit_model.encoders.checkpoint import EncoderCheckpoint
from pipit_model.encoders.text_reader import (
    CHARACTERS_A_TOKEN,
    Item,
    Known,
    ReadOptions,
    TextReader,
    TooLongError,
)
from pipit_model.inputs.texts import Texts
from pipit_model.text.tokenizer import TextError
from pipit_server.config.settings import ModelSettings
from pipit_server.engine.batch.messages import BatchFacts, Floats
from pipit_server.errors import ContextOverflow, InvalidRequest
from pipit_server.service.admission.call import INLINE_SIZE, Call
from pipit_server.service.embed.schema import TextOptions
from pipit_server.service.embed.tokens import decode, locate_tokens
from pipit_server.service.generate.model_of_text import TOKEN_BYTES, ModelOfText
from pipit_server.service.generate.schema import DetokenizeRequest, TokenizeRequest
from pipit_server.service.generate.text_model import TokenSpans
from pipit_server.service.one_pass import OnePassModel, OnePassTicket

# A request is tokenized a part at a time, only so far ahead that the engine's batches are full.
_PARTS_AHEAD = 3
_MOST_STRETCH = 4  # texts that will be cut may make a part so many times as long
ITEM_OVERHEAD = 30  # in characters
_TOKENIZE_FIELDS = {"model", "prompt", "add_special_tokens", "pieces"}
_EXAMPLES = {
    "embedding": ("/embed", {"inputs": "Pipits nest on the ground."}),
    "reranker": ("/rerank", {"query": "What do pipits eat?", "texts": ["Pipits eat insects."]}),
    "token-classifier": ("/classify", {"texts": ["Ada Lovelace lived in London."]}),
    "text-classifier": ("/classify", {"texts": ["What a lovely bird!"]}),
}
KINDS = tuple(_EXAMPLES)


Place = Callable[[int], str]  # what the caller calls the item at an index


class EncoderOutputs(NamedTuple):
    values: Floats  # [N, ...]
    truncated: NDArray[np.bool_]  # [N]
    tokens: int  # that the model read


def _dimensions(checkpoint: EncoderCheckpoint) -> int:
    return min(checkpoint.outputs, checkpoint.chain.dimensions or checkpoint.outputs)


class ServedEncoder(OnePassModel[EncoderCheckpoint], ModelOfText[EncoderCheckpoint, BatchFacts]):
    noun = "an encoder"
    context_length: int

    def _set_up(self) -> None:
        settings, checkpoint = self.settings, self.checkpoint
        named = locate(settings.tokenizer, None) if settings.tokenizer else None
        folder = named or checkpoint.tokenizer_folder
        self.reader = TextReader(checkpoint, folder, settings.context_length)
        self.context_length = self.reader.limit
        self.truncates: bool = self.outlined["truncate"]
        self.dimensions = _dimensions(checkpoint)

    @property
    def tasks(self) -> set[str]:
        return {self.checkpoint.kind, "tokenize"}

    @property
    def example(self) -> str:
        path, body = _EXAMPLES[self.checkpoint.kind]
        return f"{path} -d '{json.dumps(body)}'"

    @classmethod
    def outline(cls, settings: ModelSettings, checkpoint: EncoderCheckpoint) -> dict[str, Any]:
        labels, column = checkpoint.labels, checkpoint.text_column
        caps = checkpoint.chain.max_tokens, checkpoint.body.context_length, settings.context_length
        is_set = "truncate" in settings.model_fields_set
        return {
            "kind": checkpoint.kind,
            "context_length": min(filter(None, caps)),
            # A head that Pipit trained learnt from cut texts, so it is served in the same way.
            "truncate": settings.truncate if is_set else bool(column),
            "prompt_names": list(checkpoint.chain.prompts),
            **({"label_count": len(labels)} if labels else {"dimensions": _dimensions(checkpoint)}),
            **({"text_column": column} if column else {}),
        }

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"context_length": self.context_length}

    def footprint(self, device: str) -> tuple[int, int]:
        return super().footprint(device)[0], TOKEN_BYTES * self.reader.vocab_size

    async def encode(
        self,
        call: Call,
        items: Sequence[Item],
        options: TextOptions,
        param: str,
        *,
        finish: Callable[[slice, Texts, Floats], Awaitable[Floats]] | None = None,
        width: int | None = None,
        how: ReadOptions | None = None,
        place: Place | None = None,
        errors: dict[int, str] | None = None,
    ) -> EncoderOutputs:
        """A row of outputs for each item, after `finish` has made each part `width` wide.

        Given `errors`, a bad item is noted there, and does not fail the others.
        """
        reading, name = how or self.reading(options), place or f"{param}[{{}}]".format
        self.queue.reserve(call)
        shape = len(items), self.checkpoint.outputs if width is None else width
        values, truncated = np.empty(shape, np.float32), np.zeros(len(items), bool)
        sent: deque[tuple[slice, Texts, OnePassTicket]] = deque()
        known: Known = {}
        tokens, may_be_refused = 0, not reading.truncates and errors is None

        def reject(at: int, error: TextError) -> None:
            if errors is None:
                cause = f"`{name(at)}`: {error}"
                if isinstance(error, TooLongError):
                    raise ContextOverflow(cause, param, self.context_length, "", item=name(at))
                raise InvalidRequest(cause, param, item=name(at), cause=str(error))
            errors[at] = str(error)

        async def read(part: slice, size: int, known: Known) -> Texts:
            try:
                arguments = items[part], reading, known, call.check
                texts, cut, unreadable = await call.run(size, self.reader.read, *arguments)
            except TextError as error:
                raise InvalidRequest(f"`{param}`: {error}", param) from None
            for at, cause in unreadable.items():
                reject(part.start + at, cause)
            if cut:
                truncated[part][cut] = True
            return texts

        async def receive() -> None:
            part, texts, ticket = sent[0]
            outputs = await ticket.result
            if not (finite := np.isfinite(outputs)).all():
                overflows = ~finite.all(axis=1)
                if not self.checkpoint.head.pooling:  # a row for each token
                    overflows = np.logical_or.reduceat(overflows, texts.starts[:-1])
                for at in np.flatnonzero(overflows).tolist():
                    cause = f"it makes {self.name} overflow in {self.facts.dtype}"
                    reject(part.start + at, TextError(f"{cause}, or the weights are not finite"))
                outputs = np.nan_to_num(outputs)
            values[part] = await finish(part, texts, outputs) if finish else outputs
            sent.popleft()

        try:
            async with call.within(options.timeout):
                for part, size in self._parts(items):
                    texts = await read(part, size, known)
                    tokens += texts.tokens.shape[1]
                    sent.append((part, texts, self._submit(call, texts, is_first=not part.start)))
                    if len(sent) > _PARTS_AHEAD:
                        # The longest is tried before any wait, so that a refusal wastes little.
                        if may_be_refused:
                            at, length = await call.run(len(items), find_longest, items)
                            await read(slice(at, at + 1), length, {})
                            may_be_refused = False
                        await receive()
                while sent:
                    await receive()
        finally:
            for *_, ticket in sent:
                self._dispatch.withdraw(ticket)
        self._metrics.prompt_tokens.labels(self.name).inc(tokens)
        self._metrics.truncated_texts.labels(self.name).inc(int(np.count_nonzero(truncated)))
        return EncoderOutputs(values, truncated, tokens)

    async def tokenize(self, call: Call, request: TokenizeRequest) -> TokenSpans:
        for name in sorted(request.model_fields_set - _TOKENIZE_FIELDS):
            default = TokenizeRequest.model_fields[name].get_default(call_default_factory=True)
            if getattr(request, name) != default:
                message = f"`{name}` is for language models, and {self.name} is an encoder"
                raise InvalidRequest(message, name)
        prefix = self.prompt(None) if request.add_special_tokens else ""
        how = {"add_special_tokens": request.add_special_tokens, "for_pieces": request.pieces}
        [found] = await self.tokenize_texts(
            call, [prefix + (request.prompt or "")], "prompt", **how
        )
        for offsets in map(np.asarray, (found.starts, found.ends)):  # views of their arrays
            offsets -= np.minimum(offsets, len(prefix))
        return found

    async def tokenize_texts(
        self,
        call: Call,
        texts: Sequence[str],
        param: str,
        *,
        add_special_tokens: bool,
        for_pieces: bool = True,
    ) -> list[TokenSpans]:
        self.admit_unless_small(call, size := sum(map(len, texts)) + ITEM_OVERHEAD * len(texts))
        work = partial(locate_tokens, add_special_tokens=add_special_tokens, for_pieces=for_pieces)
        return await call.run(size, work, self.reader, texts, param, call.check)

    async def detokenize(self, call: Call, request: DetokenizeRequest) -> str:
        self.admit_unless_small(call, size := len(request.tokens))
        return await call.run(size, decode, self.reader, self.name, request.tokens)

    def piece(self, token: int) -> str:
        return self.reader.piece(token)

    def reading(self, options: TextOptions) -> ReadOptions:
        """The request's choices, and the model's where it has made none."""
        truncates = self.truncates if options.truncate is None else options.truncate
        direction = options.truncation_direction
        from_left = direction.lower() == "left" if direction else None
        return ReadOptions(self.prompt(options.prompt_name), truncates, from_left)

    def prompt(self, name: str | None) -> str:
        chain = self.checkpoint.chain
        if name is not None and name not in chain.prompts:
            raise InvalidRequest(
                f"{self.name} has no prompt named {reprlib.repr(name)}; it has "
                + (", ".join(chain.prompts) or "none, so put any prefix into the text"),
                "prompt_name",
            )
        return chain.default_prompt if name is None else chain.prompts[name]

    def _parts(self, items: Sequence[Item]) -> Iterator[tuple[slice, int]]:
        """Slices, and their characters. The first is short, so that the engine starts soon."""
        start, size, kept, room, query = 0, 0, 0, INLINE_SIZE // 2, None
        for end, item in enumerate(items, 1):
            first, *second = [item] if isinstance(item, str) else item
            is_known = bool(second) and first is query  # and so is not tokenized again
            length = min(len(first), self.context_length) if is_known else len(first)
            length, query = length + ITEM_OVERHEAD + sum(map(len, second)), second and first
            size += length
            kept += min(length, CHARACTERS_A_TOKEN * self.context_length)  # the rest is cut
            if kept >= room or size >= _MOST_STRETCH * room or end == len(items):
                yield slice(start, end), size
                start, size, kept, room = end, 0, 0, CHARACTERS_A_TOKEN * self.facts.room


def find_longest(items: Sequence[Item]) -> tuple[int, int]:
    """Its index, and its length in characters."""
    lengths = [len(item) if isinstance(item, str) else sum(map(len, item)) for item in items]
    return lengths.index(longest := max(lengths)), longest
