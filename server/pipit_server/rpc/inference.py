"""The methods of pipit.v1.Inference."""

import json
from collections.abc import AsyncIterator
from typing import Any

from google.protobuf.message import Message

from pipit_proto.v1 import inference_pb2 as pb
from pipit_server.rpc.methods import Method
from pipit_server.service.calls import Call
from pipit_server.service.classify_inputs import ClassifyOptions, Images, Inputs, Rows, Tables
from pipit_server.service.errors import InvalidRequest
from pipit_server.service.nesting import check_nesting
from pipit_server.service.replies import Fields, classify_reply, generate_reply, tokenize_reply
from pipit_server.service.schema import DetokenizeRequest, GenerateRequest, TokenizeRequest
from pipit_server.service.service import Service

DESCRIPTOR = pb.DESCRIPTOR.services_by_name["Inference"]


def _fields(message: Message) -> Fields:
    """The fields that are set, as REST would have them, so that one parser judges both."""
    fields: Fields = {}
    for field, value in message.ListFields():
        if field.name == "messages":
            value = [{"role": turn.role, "content": turn.content} for turn in value]
        elif field.message_type and field.message_type.GetOptions().map_entry:
            value = {str(key): value[key] for key in sorted(value)}
        elif field.is_repeated:
            value = list(value)
        fields[field.name] = value
    return fields


def _generate_request(message: Any) -> GenerateRequest:
    fields = _fields(message)
    if "prompt_token_ids" in fields:
        if "prompt" in fields:
            raise InvalidRequest("send only one of `prompt` and `prompt_token_ids`", "prompt")
        fields["prompt"] = fields.pop("prompt_token_ids")
    if "json_schema" in fields:
        check_nesting(fields["json_schema"].encode(), "`json_schema`", "json_schema")
        try:
            fields["json_schema"] = json.loads(fields["json_schema"])
        except (ValueError, RecursionError) as error:
            raise InvalidRequest(f"`json_schema` is not JSON: {error}", "json_schema") from None
    return GenerateRequest.parse(fields)


async def _generate(service: Service, call: Call, message: Any) -> AsyncIterator[Fields]:
    request = _generate_request(message)
    model = service.decoder(call, request.model, chat=request.messages is not None)
    job = await model.generate(call, request)
    yield generate_reply(call, model, request, (await job.results())[0])


async def _generate_stream(service: Service, call: Call, message: Any) -> AsyncIterator[Fields]:
    request = _generate_request(message)
    model = service.decoder(call, request.model, chat=request.messages is not None)
    async for delta in (await model.generate(call, request)).deltas():
        yield generate_reply(call, model, request, delta)


async def _tokenize(service: Service, call: Call, message: Any) -> AsyncIterator[Fields]:
    request = TokenizeRequest.parse(_fields(message))
    model = service.decoder(call, request.model, chat=request.messages is not None)
    yield tokenize_reply(model, await model.tokenize(request))


async def _detokenize(service: Service, call: Call, message: Any) -> AsyncIterator[Fields]:
    request = DetokenizeRequest.parse({"tokens": []} | _fields(message))
    yield {"text": await service.decoder(call, request.model).detokenize(request)}


async def _classify(service: Service, call: Call, message: Any) -> AsyncIterator[Fields]:
    given: list[Inputs] = []
    if message.features:
        given.append(Rows([_row(row) for row in message.features]))
    if message.images:
        given.append(Images(list(message.images)))
    if message.HasField("csv"):
        given.append(Tables([message.csv]))
    if len(given) != 1:
        raise InvalidRequest("send one of `features`, `images` and `csv`")
    chosen = [name for name in ClassifyOptions.model_fields if message.HasField(name)]
    options = ClassifyOptions.parse({name: getattr(message, name) for name in chosen})
    yield await classify_reply(await service.classify(call, given[0], options), options)


def _row(row: pb.Row) -> list[float] | Fields:
    if not row.cells:
        return list(row.numbers)
    if row.numbers:
        raise InvalidRequest("a row has both `numbers` and `cells`", "features")
    cells = ((name, cell, cell.WhichOneof("value")) for name, cell in row.cells.items())
    return {name: kind and getattr(cell, kind) for name, cell, kind in cells}


async def _list_models(service: Service, call: Call, message: Any) -> AsyncIterator[Fields]:
    service.require_open()
    yield {"models": [model.describe() for model in service.models]}


METHODS: dict[str, tuple[str, Method]] = {
    "Generate": ("generate", _generate),
    "GenerateStream": ("generate", _generate_stream),
    "Tokenize": ("tokenize", _tokenize),
    "Detokenize": ("detokenize", _detokenize),
    "Classify": ("classify", _classify),
    "ListModels": ("list_models", _list_models),
}
