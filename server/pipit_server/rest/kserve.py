"""The Open Inference Protocol (KServe v2) over REST, with Triton's binary tensors."""

from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import Field

from pipit_server.rest.dialects import Dialect
from pipit_server.rest.exchange import (
    MAX_UPLOAD_BYTES,
    STATUS,
    Exchange,
    Handled,
    Handler,
    json_response,
)
from pipit_server.rest.openapi import A_ONE, documented
from pipit_server.service import open_inference
from pipit_server.service.errors import InvalidRequest, ServiceError
from pipit_server.service.served_classifier import ServedClassifier

router = APIRouter(prefix="/v2", tags=["KServe"])

_JSON_LENGTH = "inference-header-content-length"


class _Named(Dialect):
    name: str = Field(max_length=1000)
    parameters: dict[str, Any] = {}


class _Input(_Named):
    shape: list[int] = Field(max_length=8)
    datatype: str
    data: list[Any] = []


class _Body(Dialect):
    id: str | None = None
    parameters: dict[str, Any] = {}
    inputs: list[_Input] = Field(min_length=1, fail_fast=True)
    outputs: list[_Named] = Field([], fail_fast=True)


_INFER = documented(
    {
        "A row, for digits": {
            "inputs": [{"name": "features", "shape": [1, 64], "datatype": "FP32", "data": A_ONE}],
            "outputs": [{"name": "label"}],
        }
    },
    _Body,
    reply={
        "model_name": "digits",
        "model_version": "0123456789abcdef",
        "outputs": [{"name": "label", "datatype": "BYTES", "shape": [1], "data": ["1"]}],
    },
)


def _error(error: ServiceError) -> tuple[int, Any]:
    return STATUS[error.type], {"error": error.message}


def _handled(request: Request, endpoint: str, handler: Handler) -> Response:
    return Handled(request, endpoint, handler, _error, MAX_UPLOAD_BYTES)


def _model(exchange: Exchange) -> ServedClassifier:
    path = exchange.request.path_params
    return open_inference.find_model(
        exchange.service, exchange.call, path["name"], path.get("version", "")
    )


@router.get("")
async def server_metadata(request: Request) -> Response:
    return json_response(open_inference.server_metadata(request.app.state.service))


@router.get("/health/live")
async def server_live() -> Response:
    return json_response({"live": True})


@router.get("/health/ready")
async def server_ready(request: Request) -> Response:
    is_ready = request.app.state.service.why_not_ready is None
    return json_response({"ready": is_ready}, 200 if is_ready else 503)


@router.get("/models/{name}/versions/{version}", include_in_schema=False)
@router.get("/models/{name}")
async def model_metadata(request: Request, name: str) -> Response:
    async def describe(exchange: Exchange) -> Any:
        return open_inference.model_metadata(_model(exchange))

    return _handled(request, "model_metadata", describe)


@router.get("/models/{name}/versions/{version}/ready", include_in_schema=False)
@router.get("/models/{name}/ready")
async def model_ready(request: Request, name: str) -> Response:
    async def check(exchange: Exchange) -> Any:
        exchange.service.require_ready()
        return {"name": _model(exchange).name, "ready": True}

    return _handled(request, "model_ready", check)


@router.post("/models/{name}/versions/{version}/infer", include_in_schema=False)
@router.post("/models/{name}/infer", **_INFER)
async def infer(request: Request, name: str) -> Response:
    """Takes one tensor of rows or pictures. Gives `label`, `index`, `scores` and `logits`."""
    return _handled(request, "infer", _infer)


async def _infer(exchange: Exchange) -> Any:
    model = _model(exchange)
    length = exchange.request.headers.get(_JSON_LENGTH, str(len(exchange.body)))
    if not (length.isascii() and length.isdigit() and len(length) < 20):
        raise InvalidRequest(f"the header {_JSON_LENGTH} must be a number, but is {length!r:.40}")
    exchange.body, binary = exchange.body[: int(length)], exchange.body[int(length) :]
    body = _Body.parse(exchange.json())
    for tensor in (*body.inputs, *body.outputs):
        open_inference.refuse_extensions(tensor.parameters)

    outputs = await open_inference.infer(
        exchange.service,
        exchange.call,
        model,
        _read_inputs(body.inputs, binary),
        [output.name for output in body.outputs],
    )
    asked = {output.name: output.parameters.get("binary_data") for output in body.outputs}
    described, raw = [], []
    for name, datatype, values in outputs:
        fields: dict[str, Any] = {"name": name, "datatype": datatype, "shape": values.shape}
        if body.parameters.get("binary_data_output") if asked.get(name) is None else asked[name]:
            raw.append(open_inference.raw_bytes(datatype, values))
            described.append(fields | {"parameters": {"binary_data_size": len(raw[-1])}})
        else:
            described.append(fields | {"data": values.reshape(-1).tolist()})
    reply = {"model_name": model.name, "model_version": model.version, "outputs": described}
    response = json_response(reply | {"id": body.id or exchange.call.id})
    if not raw:
        return response
    headers = {_JSON_LENGTH: str(len(response.body))}
    return Response(b"".join([response.body, *raw]), 200, headers, "application/octet-stream")


def _read_inputs(inputs: list[_Input], binary: bytes) -> list[tuple[str, open_inference.Array]]:
    tensors, at = [], 0
    for tensor in inputs:
        data: bytes | list[Any] = tensor.data
        if (size := tensor.parameters.get("binary_data_size")) is not None:
            if type(size) is not int or not 0 <= size <= len(binary) - at:
                raise InvalidRequest(
                    f"`{tensor.name}` has a binary_data_size of {size!r:.40}, "
                    f"but {len(binary) - at} bytes are left"
                )
            data, at = binary[at : at + size], at + size
        values = open_inference.read_tensor(tensor.name, tensor.datatype, tensor.shape, data)
        tensors.append((tensor.name, values))
    return tensors
