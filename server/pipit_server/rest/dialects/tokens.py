"""POST /tokenize with `inputs`. TGI and TEI take the same body, but give different replies."""

from typing import Any

import numpy as np

from pipit_server.errors import ServiceError
from pipit_server.piecewise.long_lists import mapped
from pipit_server.rest.dialects import tei, tgi
from pipit_server.rest.dialects.foreign import ForeignBody, has_field, named_model
from pipit_server.rest.http_call import HttpCall
from pipit_server.rest.routing import Dialect
from pipit_server.service.embed.served import KINDS, ServedEncoder
from pipit_server.service.generate.native import choose_decoder
from pipit_server.service.generate.schema import TokenizeRequest
from pipit_server.service.generate.text_model import TokenSpans
from pipit_server.service.service import Service
from pipit_server.service.tokens import require_one_at_most
from pipit_server.validation import Text

as_tei = Dialect("Encoders", tei.error_format)
as_tgi = Dialect("TGI", tgi.error_format)


class _TokenizeOptions(ForeignBody):
    model: Text | None = None
    add_special_tokens: bool = True


class _TeiBody(_TokenizeOptions):
    unsupported = {"parameters": ({},), "truncate": (False,)}

    inputs: tei.TextOrTexts
    prompt_name: Text | None = None


class _TgiBody(_TokenizeOptions, tgi.Body):
    unsupported = {"prompt_name": ()}


async def _may_be_for_an_encoder(service: Service, call: HttpCall) -> bool:
    if "inputs" not in (body := await call.json()):
        return False
    try:
        named = named_model(service, call, body)
    except ServiceError:  # which the other route reports
        return False
    if named:
        return named.kind in KINDS
    return not body.get("parameters") and bool(service.catalogue.names_for(*KINDS))


@as_tei.route("POST /tokenize", "tokenize", claim=_may_be_for_an_encoder)
async def tokenize_as_tei(service: Service, call: HttpCall, request: _TeiBody) -> Any:
    """For an encoder, a body with `inputs` is answered in TEI's dialect."""
    catalogue, inputs = service.catalogue, request.inputs
    name = request.model or None
    if not catalogue.named(call, name):
        could_be_tgis = isinstance(inputs, str) and request.prompt_name is None
        rival = catalogue.default(catalogue.names_for("generate")) if could_be_tgis else None
        require_one_at_most([*filter(None, [rival]), *catalogue.all_of(ServedEncoder)])
    model = catalogue.choose(call, ServedEncoder, name, catalogue.names_for(*KINDS))
    prefix, adds_special = model.prompt(request.prompt_name), request.add_special_tokens
    texts = [prefix + text for text in ([inputs] if isinstance(inputs, str) else inputs)]
    found = await model.tokenize_texts(call, texts, "inputs", add_special_tokens=adds_special)
    before, after = map(len, model.reader.special_ids if adds_special else ([], []))

    def listed(text: str, tokenized: TokenSpans) -> Any:
        """TEI counts in the bytes of the text with its prefix."""
        (ids, starts, ends), data = tokenized, text.encode() + b" "
        byte_at = np.flatnonzero(np.frombuffer(data, np.uint8) & 0xC0 != 0x80).astype(np.int32)

        def token(at: int) -> dict[str, Any]:
            if not before <= at < len(ids) - after:
                piece = model.piece(ids[at])
                return {"id": ids[at], "text": piece, "special": True, "start": None, "stop": None}
            span = {"start": int(byte_at[starts[at]]), "stop": int(byte_at[ends[at]])}
            return {"id": ids[at], "text": text[starts[at] : ends[at]], "special": False} | span

        return mapped(range(len(ids)), token)

    def reply() -> Any:
        longest = max(len(tokenized.ids) for tokenized in found)
        return mapped(range(len(texts)), lambda at: listed(texts[at], found[at]), longest + 1)

    return await call.parse(reply)


@as_tgi.route("POST /tokenize", "tokenize", claim=has_field("inputs"))
async def tokenize_as_tgi(service: Service, call: HttpCall, request: _TgiBody) -> Any:
    """For a language model, it is answered in TGI's."""
    model = choose_decoder(service, call, request.model or None)
    fields = {"prompt": request.inputs, "add_special_tokens": request.add_special_tokens}
    translated = TokenizeRequest.translated(fields | {"pieces": True}, {"prompt": "inputs"})
    ids, starts, ends = await model.tokenize(call, translated)

    def piece(at: int) -> dict[str, Any]:
        start, end = starts[at], ends[at]
        return {"id": ids[at], "text": request.inputs[start:end], "start": start, "stop": end}

    return mapped(range(len(ids))[-(request.parameters.truncate or 0) :], piece)
