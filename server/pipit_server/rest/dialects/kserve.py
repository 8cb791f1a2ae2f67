"""The Open Inference Protocol (KServe v2) over REST, with Triton's binary tensors."""

import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from fastapi import Response
from pydantic import Field, InstanceOf
from pydantic.json_schema import SkipJsonSchema

from pipit_server.errors import InvalidRequest, ServiceError
from pipit_server.piecewise.json_text import write_json
from pipit_server.piecewise.long_lists import LongList, piecewise
from pipit_server.rest.dialects.foreign import ForeignBody
from pipit_server.rest.http_call import MAX_UPLOAD_BYTES, HttpCall
from pipit_server.rest.openapi import A_ONE, documented
from pipit_server.rest.responses import json_response
from pipit_server.rest.routing import Dialect
from pipit_server.service.classify import open_inference
from pipit_server.service.classify.inputs import Inputs
from pipit_server.service.classify.open_inference import MAX_TENSORS, Array, Tensor
from pipit_server.service.classify.served import ServedClassifier
from pipit_server.service.service import Service


def _error(error: ServiceError) -> tuple[int, Any]:
    return error.http_status, {"error": error.message}  # tritonclient can print only a string


dialect = Dialect("KServe", _error, MAX_UPLOAD_BYTES, prefix="/v2/")

_JSON_LENGTH = "inference-header-content-length"


class _NamedTensor(ForeignBody):
    name: str = Field(max_length=1000)
    parameters: dict[str, Any] = {}


class _Input(_NamedTensor):
    shape: list[int] = Field(max_length=8)
    datatype: str
    data: list[Any] | SkipJsonSchema[InstanceOf[LongList]] = []


class _InferBody(ForeignBody):
    id: str | None = None
    parameters: dict[str, Any] = {}
    inputs: list[_Input] = Field(min_length=1, max_length=MAX_TENSORS, fail_fast=True)
    outputs: list[_NamedTensor] = Field([], max_length=MAX_TENSORS, fail_fast=True)


_A_ROW = {"name": "features", "shape": [1, 64], "datatype": "FP32", "data": A_ONE}
_INFER = documented({"A row, for digits": {"inputs": [_A_ROW]}}, _InferBody)


def _model(service: Service, call: HttpCall) -> ServedClassifier:
    path = call.request.path_params
    return open_inference.find_model(service, call, path["name"], path.get("version", ""))


@dialect.route("GET /v2", None)
async def server_metadata(service: Service, call: HttpCall) -> Any:
    return open_inference.server_metadata(service)


@dialect.route("GET /v2/health/live", None)
async def server_live(service: Service, call: HttpCall) -> Any:
    return {"live": True}


@dialect.route("GET /v2/health/ready", None)
async def server_ready(service: Service, call: HttpCall) -> Response:
    is_ready = service.why_not_ready is None
    return json_response({"ready": is_ready}, 200 if is_ready else 503)


@dialect.route("GET /v2/models/{name}/versions/{version}", "model_metadata", is_listed=False)
@dialect.route("GET /v2/models/{name}", "model_metadata")
async def model_metadata(service: Service, call: HttpCall) -> Any:
    return open_inference.model_metadata(_model(service, call))


@dialect.route("GET /v2/models/{name}/versions/{version}/ready", "model_ready", is_listed=False)
@dialect.route("GET /v2/models/{name}/ready", "model_ready")
async def model_ready(service: Service, call: HttpCall) -> Any:
    service.require_ready()
    return {"name": _model(service, call).name, "ready": True}


@dialect.route("POST /v2/models/{name}/versions/{version}/infer", "infer", is_listed=False)
@dialect.route("POST /v2/models/{name}/infer", "infer", _INFER)
async def infer(service: Service, call: HttpCall) -> Any:
    """Takes one tensor of rows or pictures. Gives `label`, `index`, `scores` and `logits`."""
    model, length = _model(service, call), call.headers.get(_JSON_LENGTH, str(len(call.body)))
    if not (length.isascii() and length.isdigit() and len(length) < 20):
        raise InvalidRequest(f"the header {_JSON_LENGTH} must be a number, but is {length!r:.40}")
    call.body, binary = call.body[: int(length)], memoryview(call.body)[int(length) :]
    body = await call.parse(_InferBody.parse, await call.json(long_lists=["data"]))
    inputs = await call.parse(_read_inputs, model, body, binary)
    outputs = await open_inference.infer(
        call, model, inputs, [output.name for output in body.outputs]
    )
    size = sum(values.size for _, _, values in outputs)
    return await call.run(size, _reply, model, body, outputs, body.id or call.id)


def _reply(
    model: ServedClassifier, body: _InferBody, outputs: list[tuple[str, str, Array]], reply_id: str
) -> Any:
    asked = {output.name: output.parameters.get("binary_data") for output in body.outputs}
    described, raw = [], []
    for name, datatype, values in outputs:
        fields: dict[str, Any] = {"name": name, "datatype": datatype, "shape": values.shape}
        if body.parameters.get("binary_data_output") if asked.get(name) is None else asked[name]:
            raw.append(open_inference.raw_bytes(datatype, values))
            described.append(fields | {"parameters": {"binary_data_size": len(raw[-1])}})
        else:
            described.append(fields | {"data": piecewise(values.reshape(-1), np.ndarray.tolist)})
    reply = {"model_name": model.name, "model_version": model.version, "outputs": described}
    reply["id"] = reply_id
    if not raw:
        return reply
    head = [text.encode() for text in write_json(reply)]
    headers = {_JSON_LENGTH: str(sum(map(len, head)))}
    return Response(b"".join([*head, *raw]), 200, headers, "application/octet-stream")


def _read_inputs(model: ServedClassifier, body: _InferBody, binary: memoryview) -> Inputs:
    for named in (*body.inputs, *body.outputs):
        open_inference.refuse_extensions(named.parameters)
    tensors, at = [], 0
    for tensor in body.inputs:
        data: memoryview | Sequence[Any] = tensor.data
        if (size := tensor.parameters.get("binary_data_size")) is not None:
            if type(size) is not int or not 0 <= size <= len(binary) - at:
                raise InvalidRequest(
                    f"`{tensor.name}` has a binary_data_size of {reprlib.repr(size)}, "
                    f"but {len(binary) - at} bytes are left"
                )
            data, at = binary[at : at + size], at + size
        tensors.append(Tensor(tensor.name, tensor.datatype, tensor.shape, data))
    return open_inference.read_inputs(model, tensors)
