"""The methods of the Open Inference Protocol (KServe v2)."""

from collections.abc import AsyncIterator
from typing import Any

from pipit_proto.kserve import open_inference_pb2 as pb
from pipit_server.rpc.methods import Method
from pipit_server.service import open_inference
from pipit_server.service.calls import Call
from pipit_server.service.errors import InvalidRequest, Unavailable
from pipit_server.service.replies import Fields
from pipit_server.service.service import Service

DESCRIPTOR = pb.DESCRIPTOR.services_by_name["GRPCInferenceService"]


async def _server_live(service: Service, call: Call, message: Any) -> AsyncIterator[Fields]:
    yield {"live": True}


async def _server_ready(service: Service, call: Call, message: Any) -> AsyncIterator[Fields]:
    yield {"ready": service.why_not_ready is None}


async def _model_ready(service: Service, call: Call, message: Any) -> AsyncIterator[Fields]:
    try:
        service.require_ready()
        open_inference.find_model(service, call, message.name, message.version)
    except Unavailable:
        yield {"ready": False}
    else:
        yield {"ready": True}


async def _server_metadata(service: Service, call: Call, message: Any) -> AsyncIterator[Fields]:
    yield open_inference.server_metadata(service)


async def _model_metadata(service: Service, call: Call, message: Any) -> AsyncIterator[Fields]:
    model = open_inference.find_model(service, call, message.name, message.version)
    yield open_inference.model_metadata(model)


async def _model_infer(service: Service, call: Call, message: Any) -> AsyncIterator[Fields]:
    model = open_inference.find_model(service, call, message.model_name, message.model_version)
    for tensor in (*message.inputs, *message.outputs):
        open_inference.refuse_extensions(tensor.parameters)
    raw = message.raw_input_contents
    if raw and len(raw) != len(message.inputs):
        raise InvalidRequest(f"{len(message.inputs)} inputs have {len(raw)} raw_input_contents")
    tensors = []
    for index, own in enumerate(message.inputs):
        data = raw[index] if raw else [x for _, items in own.contents.ListFields() for x in items]
        values = open_inference.read_tensor(own.name, own.datatype, list(own.shape), data)
        tensors.append((own.name, values))
    wanted = [output.name for output in message.outputs]
    outputs = await open_inference.infer(service, call, model, tensors, wanted)
    yield {
        "model_name": model.name,
        "model_version": model.version,
        "id": message.id or call.id,
        "outputs": [{"name": n, "datatype": kind, "shape": v.shape} for n, kind, v in outputs],
        "raw_output_contents": [open_inference.raw_bytes(kind, v) for _, kind, v in outputs],
    }


METHODS: dict[str, tuple[str, Method]] = {
    "ServerLive": ("probe", _server_live),
    "ServerReady": ("probe", _server_ready),
    "ModelReady": ("model_ready", _model_ready),
    "ServerMetadata": ("server_metadata", _server_metadata),
    "ModelMetadata": ("model_metadata", _model_metadata),
    "ModelInfer": ("infer", _model_infer),
}
