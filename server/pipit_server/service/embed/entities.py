"""Finds the entities in texts with a token classifier."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pipit_model.encoders.entities import Entities, EntityFinder
from pipit_model.inputs.texts import Texts
from pipit_server.engine.batch.messages import Floats
from pipit_server.piecewise.long_lists import mapped
from pipit_server.service.admission.call import Call
from pipit_server.service.embed.schema import EntitiesRequest
from pipit_server.service.embed.served import EncoderOutputs, ServedEncoder

_SIZE_OF_A_TOKEN = 8  # as `Call.run` sizes work: it is tokenized again, and grouped in Python


class FoundEntities(NamedTuple):
    encoded: EncoderOutputs  # without values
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
    finder, entities = EntityFinder(model.reader, model.checkpoint.labels), list[Entities]()

    def group(part: slice, tokens: Texts, logits: Floats) -> None:
        for at, rows in enumerate(np.split(logits, tokens.starts[1:-1]), part.start):
            call.check()
            entities.append(finder.find("" if at in (errors or ()) else request.texts[at], rows))

    async def finish(part: slice, tokens: Texts, logits: Floats) -> Floats:
        size = _SIZE_OF_A_TOKEN * len(logits) + sum(map(len, request.texts[part]))
        await call.run(size, group, part, tokens, logits)
        return np.empty(0, np.float32)

    how = model.reading(request)._replace(from_left=False)
    encoded = await model.encode(
        call, request.texts, request, param, finish=finish, width=0, how=how, errors=errors
    )
    return FoundEntities(encoded, request.texts, entities)
