"""Tokenizing and detokenizing by any model of text, with the replies that all transports give."""

from collections.abc import Sequence
from typing import Any, cast

from pipit_server.errors import InvalidRequest
from pipit_server.piecewise.long_lists import mapped, piecewise
from pipit_server.service.admission.call import Call
from pipit_server.service.embed import tokens as encoder_tokens
from pipit_server.service.embed.served import ServedEncoder
from pipit_server.service.generate.native import choose_decoder
from pipit_server.service.generate.schema import DetokenizeRequest, TokenizeRequest
from pipit_server.service.generate.served import ServedDecoder
from pipit_server.service.service import Service

Fields = dict[str, Any]
ModelOfText = ServedDecoder | ServedEncoder

_READ_BY_ENCODERS = {"model", "prompt", "add_special_tokens", "pieces"}


def choose(service: Service, call: Call, name: str | None) -> ModelOfText:
    """Without a name, a prompt is for the model that would continue it, or the only encoder."""
    catalogue, noun = service.catalogue, "a language model or an encoder"
    if name is None and not catalogue.all_of(ServedDecoder):
        require_one_at_most(catalogue.all_of(ServedEncoder))
    wanted = cast(type[ModelOfText], ModelOfText)
    return catalogue.choose(call, wanted, name, lambda model: model.has_kv_cache, noun)


def require_one_at_most(likely: Sequence[ModelOfText]) -> None:
    """Another model's tokens look just as plausible, so a guess would go unnoticed."""
    if len(likely) > 1:
        names = ", ".join(model.name for model in likely)
        message = f"several models could be meant: set `model` to one of {names}"
        raise InvalidRequest(message, "model")


async def tokenize(service: Service, call: Call, request: TokenizeRequest) -> Fields:
    """Turn text or a chat into token ids. Name an encoder in `model`."""
    if request.messages:
        model: ModelOfText = choose_decoder(service, call, request.model, request.messages)
    else:
        model = choose(service, call, request.model)
    return await tokenize_with(call, model, request)


async def tokenize_with(call: Call, model: ModelOfText, request: TokenizeRequest) -> Fields:
    prefix = ""
    if isinstance(model, ServedDecoder):
        ids, starts, ends = await model.tokenize(call, request)
        spell = model.text.tokenizer.piece
    else:
        _refuse_what_only_decoders_read(model, request)
        prefix = model.prompt(None) if request.add_special_tokens else ""
        how = {"add_special_tokens": request.add_special_tokens, "for_pieces": request.pieces}
        texts, spell = [prefix + (request.prompt or "")], model.reader.piece
        [(ids, starts, ends)] = await encoder_tokens.tokenize(call, model, texts, "prompt", **how)

    def piece(at: int) -> Fields:
        start, end = (max(offsets[at] - len(prefix), 0) for offsets in (starts, ends))
        return {"id": ids[at], "text": spell(ids[at]), "start": start, "end": end}

    reply = {"tokens": piecewise(ids, list), "count": len(ids)}
    reply["max_model_len"] = model.context_length
    return reply | ({"pieces": mapped(range(len(ids)), piece)} if request.pieces else {})


async def detokenize(service: Service, call: Call, request: DetokenizeRequest) -> str:
    if isinstance(model := choose(service, call, request.model), ServedDecoder):
        return await model.detokenize(call, request)
    return await encoder_tokens.detokenize(call, model, request.tokens)


def _refuse_what_only_decoders_read(model: ServedEncoder, request: TokenizeRequest) -> None:
    for name in sorted(request.model_fields_set - _READ_BY_ENCODERS):
        if getattr(request, name) != TokenizeRequest.model_fields[name].default:
            message = f"`{name}` is for language models, and {model.name} is an encoder"
            raise InvalidRequest(message, name)
