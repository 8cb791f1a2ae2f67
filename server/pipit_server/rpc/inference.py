"""The methods of pipit.v1.Inference."""

from collections.abc import AsyncIterator, Sequence
from typing import Any

from google.protobuf.message import Message

from pipit_proto.v1 import inference_pb2 as pb
from pipit_server.errors import InvalidRequest
from pipit_server.piecewise.json_text import read_json
from pipit_server.piecewise.long_lists import mapped, piecewise
from pipit_server.rpc.methods import Fields, Method
from pipit_server.service import tokens
from pipit_server.service.admission.call import Call
from pipit_server.service.classify.inputs import (
    MAX_IMAGES,
    ClassifyOptions,
    Images,
    Inputs,
    Rows,
    Tables,
    check_count,
)
from pipit_server.service.classify.native import classify, classify_texts
from pipit_server.service.embed import tasks
from pipit_server.service.embed.schema import EmbedRequest, RerankRequest
from pipit_server.service.generate import native
from pipit_server.service.generate.schema import (
    MAX_GRAMMAR_CHARACTERS,
    MAX_TOKEN_IDS,
    DetokenizeRequest,
    GenerateRequest,
    TokenizeRequest,
)
from pipit_server.service.service import Service
from pipit_server.validation import MAX_TEXTS, too_long

DESCRIPTOR = pb.DESCRIPTOR.services_by_name["Inference"]


def _fields(message: Message) -> Fields:
    """The fields that are set, as REST would have them, so that one parser judges both."""
    fields: Fields = {}
    for field, value in message.ListFields():
        if field.is_repeated and len(value) > MAX_TOKEN_IDS:  # no list may be longer
            name = "prompt" if field.name == "prompt_token_ids" else field.name
            raise too_long(f"`{name}`", len(value), "items", MAX_TOKEN_IDS, name)
        if field.name == "messages":
            value = list(map(_turn, value))
        elif field.name == "tools":
            value = list(map(_tool, value))
        elif field.name == "json_schema":
            value = read_json(value.encode(), "`json_schema`", "json_schema")
        elif field.message_type and field.message_type.GetOptions().map_entry:
            value = {str(key): value[key] for key in sorted(value)}
        elif field.is_repeated:
            value = list(value)
        fields[field.name] = value
    return fields


def _turn(turn: pb.Message) -> Fields:
    fields = {"role": "", "content": ""} | _fields(turn)
    calls = ((call.id, _fields(call.function)) for call in turn.tool_calls)
    return fields | {"tool_calls": [{"id": id_, "function": called} for id_, called in calls]}


def _tool(tool: pb.Tool) -> Fields:
    subject = f"the schema of the tool {tool.name:.128}"
    schema = read_json(tool.parameters.encode() or b"{}", subject, "tools")
    function = {"name": tool.name, "description": tool.description, "strict": tool.strict}
    return {"function": function | {"parameters": schema}}


def _generate_request(message: Any) -> GenerateRequest:
    if (size := sum(len(tool.parameters) for tool in message.tools)) > 4 * MAX_GRAMMAR_CHARACTERS:
        raise too_long("`tools`", size, "characters", MAX_GRAMMAR_CHARACTERS, "tools")
    fields = _fields(message)
    if "tool_name" in fields:
        if "tool_choice" in fields:
            raise InvalidRequest("send only one of `tool_choice` and `tool_name`", "tool_choice")
        fields["tool_choice"] = {"function": {"name": fields.pop("tool_name")}}
    fields["stream"] = isinstance(message, pb.GenerateStreamRequest)
    if "prompt_token_ids" in fields:
        if "prompt" in fields:
            raise InvalidRequest("send only one of `prompt` and `prompt_token_ids`", "prompt")
        fields["prompt"] = fields.pop("prompt_token_ids")
    return GenerateRequest.parse(fields)


async def _generate(service: Service, call: Call, message: Any) -> Fields | AsyncIterator[Fields]:
    return await native.generate(service, call, await call.parse(_generate_request, message))


async def _tokenize(service: Service, call: Call, message: Any) -> Fields:
    request = await call.parse(lambda: TokenizeRequest.parse(_fields(message)))
    return await tokens.tokenize(service, call, request)


async def _detokenize(service: Service, call: Call, message: Any) -> Fields:
    request = await call.parse(lambda: DetokenizeRequest.parse({"tokens": []} | _fields(message)))
    return {"text": await tokens.detokenize(service, call, request)}


async def _classify(service: Service, call: Call, message: Any) -> Fields:
    chosen = [name for name in ClassifyOptions.model_fields if message.HasField(name)]
    options = ClassifyOptions.parse({name: getattr(message, name) for name in chosen})
    call.timeout = options.timeout
    given = message.features, message.images, message.HasField("csv"), message.texts
    if sum(map(bool, given)) != 1:
        raise InvalidRequest("send one of `features`, `images`, `csv` and `texts`")
    if not message.texts:
        return await classify(service, call, await call.parse(_inputs, message), options)
    check_count(len(message.texts), MAX_TEXTS, "texts")
    model = tasks.choose(service, call, options.model, "classify")
    return await classify_texts(call, model, await call.parse(_items, message.texts), options)


def _items(texts: Sequence[pb.TextItem]) -> list[str | list[str]]:
    return [[item.text, item.second] if item.HasField("second") else item.text for item in texts]


async def _embed(service: Service, call: Call, message: Any) -> Fields:
    request = await call.parse(lambda: EmbedRequest.parse({"texts": []} | _fields(message)))
    call.timeout = request.timeout
    model = tasks.choose(service, call, request.model, "embed")
    vectors, truncated, _ = encoded = await tasks.embed(call, model, request)

    def embedding(at: int) -> Fields:
        return {"values": vectors[at].tolist(), "truncated": bool(truncated[at])}

    embeddings = mapped(range(len(vectors)), embedding, 1 + vectors.shape[1] // 8)
    return tasks.identity(model, encoded) | {"embeddings": embeddings}


async def _rerank(service: Service, call: Call, message: Any) -> Fields:
    unset = {"query": "", "texts": []}
    request = await call.parse(lambda: RerankRequest.parse(unset | _fields(message)))
    call.timeout = request.timeout
    model = tasks.choose(service, call, request.model, "rerank")
    return tasks.ranking_reply(model, await tasks.rerank(call, model, request))


def _inputs(message: Any) -> Inputs:
    if message.features:
        return Rows(mapped(message.features, _row))
    if message.images:
        check_count(len(message.images), MAX_IMAGES, "images")
        return Images(list(message.images))
    return Tables([message.csv])


def _row(row: pb.Row) -> Sequence[float] | Fields:
    if not row.cells:
        return piecewise(row.numbers, list)
    if row.numbers:
        raise InvalidRequest("a row has both `numbers` and `cells`", "features")
    cells = ((name, cell, cell.WhichOneof("value")) for name, cell in row.cells.items())
    return {name: kind and getattr(cell, kind) for name, cell, kind in cells}


async def _list_models(service: Service, call: Call, message: Any) -> Fields:
    service.catalogue.require_open()
    await service.catalogue.discover()
    return {"models": [listing.describe() for listing in service.catalogue.listings()]}


METHODS: dict[str, tuple[str, Method]] = {
    "Generate": ("generate", _generate),
    "GenerateStream": ("generate", _generate),
    "Tokenize": ("tokenize", _tokenize),
    "Detokenize": ("detokenize", _detokenize),
    "Classify": ("classify", _classify),
    "Embed": ("embed", _embed),
    "Rerank": ("rerank", _rerank),
    "ListModels": ("list_models", _list_models),
}
