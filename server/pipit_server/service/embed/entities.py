"""Finds the entities in texts with a token classifier."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pipit_model.encoders.entities import Entities, EntityFinder
from pipit_model.encoders.windows import Window, split_text
from pipit_model.inputs.texts import Texts
from pipit_model.text.tokenizer import TextError
from pipit_server.engine.batch.messages import Floats
from pipit_server.piecewise.long_lists import mapped
from pipit_server.service.admission.call import Call
from pipit_server.service.embed.schema import EntitiesRequest
from pipit_server.service.embed.served import ITEM_OVERHEAD, EncoderOutputs, ServedEncoder

_SIZE_OF_A_TOKEN = 8  # as `Call.run` sizes work: it is tokenized again, and grouped in Python


class FoundEntities(NamedTuple):
    encoded: EncoderOutputs  # of the windows, without values
    texts: Sequence[str]
    entities: list[Entities]

    def of(self, item: int, label: str = "label", text: str = "text") -> list[dict[str, Any]]:
        """One text's entities. Dialects have different names for two of the fields."""
        whole = self.texts[item]
        return [
            {label: name, "score": score, text: whole[start:end], "start": start, "end": end}
            for name, score, start, end in self.entities[item].tolist()
        ]

    def by_text(self, describe: Callable[[int], Any]) -> Sequence[Any]:
        """A reply's list, which is built in pieces if it is long."""
        weight = 5 * max(map(len, self.entities)) + 2
        return mapped(range(len(self.texts)), describe, weight)


async def find_entities(
    call: Call,
    model: ServedEncoder,
    request: EntitiesRequest,
    param: str = "texts",
    errors: dict[int, str] | None = None,
) -> FoundEntities:
    """A long text is read in windows, so none is ever cut."""
    texts, finder = request.texts, EntityFinder(model.reader, model.checkpoint.labels)
    windows: list[tuple[int, Window]] = []  # each with the index of its text
    entities: list[Entities] = []
    failures: dict[int, str] = {}  # by window

    def split() -> list[str]:
        for item, text in enumerate(texts):
            try:
                found = list(split_text(model.reader, text, call.check))
            except TextError:  # reading it whole reports the cause
                found = [Window(0, len(text), range(len(text)))]
            windows.extend((item, window) for window in found)
        return [texts[item][window.start : window.end] for item, window in windows]

    def group(part: slice, tokens: Texts, logits: Floats) -> None:
        for at, rows in enumerate(np.split(logits, tokens.starts[1:-1]), part.start):
            call.check()
            item, window = windows[at]
            if at not in failures:
                finder.add(texts[item], window, rows)
            if at + 1 == len(windows) or windows[at + 1][0] != item:
                entities.append(finder.take(texts[item]))

    async def finish(part: slice, tokens: Texts, logits: Floats) -> Floats:
        size = _SIZE_OF_A_TOKEN * len(logits) + sum(map(len, pieces[part]))
        await call.run(size, group, part, tokens, logits)
        return np.empty(0, np.float32)

    how = model.reading(request)._replace(prompt="", truncates=False)
    place = model.queue.reserve(call)
    async with call.within(request.timeout):
        pieces = await call.run(sum(map(len, texts)) + ITEM_OVERHEAD * len(texts), split)
        place.release()  # `encode` takes it again at once
        encoded = await model.encode(
            call,
            pieces,
            request,
            param,
            finish=finish,
            width=0,
            how=how,
            place=lambda at: f"{param}[{windows[at][0]}]",
            errors=None if errors is None else failures,
        )
    if errors is not None:
        errors |= {windows[at][0]: cause for at, cause in failures.items()}
    return FoundEntities(encoded, texts, entities)
