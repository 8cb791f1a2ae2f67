"""Tokenizing and detokenizing by any model of text, with the replies that all transports give."""

from collections.abc import Sequence
from typing import Any, cast

from pipit_server.errors import InvalidRequest
from pipit_server.piecewise.long_lists import mapped, piecewise
from pipit_server.service.admission.call import Call
from pipit_server.service.generate.model_of_text import ModelOfText
from pipit_server.service.generate.schema import DetokenizeRequest, TokenizeRequest
from pipit_server.service.listing import Listing
from pipit_server.service.served_model import AnyModel
from pipit_server.service.service import Service

Fields = dict[str, Any]
AnyModelOfText = ModelOfText[Any, Any]
_ANY_OF_TEXT = cast(type[AnyModelOfText], ModelOfText)  # mypy refuses an abstract class here


def choose(service: Service, call: Call, name: str | None, chat: object = None) -> AnyModelOfText:
    """Without a name, a text is for the model that would continue it, or the only one."""
    catalogue = service.catalogue
    defaults = catalogue.names_for("chat") if chat else []
    if not defaults:
        defaults = catalogue.names_for("generate", "tokenize")
        if defaults[:1] != catalogue.names_for("generate")[:1] and not catalogue.named(call, name):
            require_one_at_most(catalogue.all_of(_ANY_OF_TEXT))
    return catalogue.choose(call, _ANY_OF_TEXT, name, defaults)


def require_one_at_most(likely: Sequence[AnyModel | Listing]) -> None:
    """Another model's tokens look just as plausible, so a guess would go unnoticed."""
    if len(likely) > 1:
        names = ", ".join(model.name for model in likely)
        message = f"several models could be meant: set `model` to one of {names}"
        raise InvalidRequest(message, "model")


async def tokenize(service: Service, call: Call, request: TokenizeRequest) -> Fields:
    """Turn text or a chat into token ids. Name an encoder in `model`."""
    model = choose(service, call, request.model, request.messages)
    return await tokenize_with(call, model, request)


async def tokenize_with(call: Call, model: AnyModelOfText, request: TokenizeRequest) -> Fields:
    ids, starts, ends = await model.tokenize(call, request)

    def piece(at: int) -> Fields:
        return {"id": ids[at], "text": model.piece(ids[at]), "start": starts[at], "end": ends[at]}

    reply = {"tokens": piecewise(ids, list), "count": len(ids)}
    reply["max_model_len"] = model.context_length
    return reply | ({"pieces": mapped(range(len(ids)), piece)} if request.pieces else {})


async def detokenize(service: Service, call: Call, request: DetokenizeRequest) -> str:
    return await choose(service, call, request.model).detokenize(call, request)
