"""The methods of the Open Inference Protocol (KServe v2)."""

from typing import Any

from pipit_proto.kserve import open_inference_pb2 as pb
from pipit_server.errors import InvalidRequest, Unavailable
from pipit_server.piecewise.long_lists import VALUES_AT_ONCE, LongList, mapped, pieces_of
from pipit_server.rpc.methods import Fields, Method
from pipit_server.service.admission.call import Call
from pipit_server.service.classify import open_inference
from pipit_server.service.classify.inputs import Inputs
from pipit_server.service.classify.open_inference import MAX_TENSORS, Tensor
from pipit_server.service.classify.served import ServedClassifier
from pipit_server.service.service import Service
from pipit_server.validation import too_long

DESCRIPTOR = pb.DESCRIPTOR.services_by_name["GRPCInferenceService"]


async def _server_live(service: Service, call: Call, message: Any) -> Fields:
    return {"live": True}


async def _server_ready(service: Service, call: Call, message: Any) -> Fields:
    return {"ready": service.why_not_ready is None}


async def _model_ready(service: Service, call: Call, message: Any) -> Fields:
    try:
        service.require_ready()
        open_inference.find_model(service, call, message.name, message.version)
    except Unavailable:
        return {"ready": False}
    return {"ready": True}


async def _server_metadata(service: Service, call: Call, message: Any) -> Fields:
    return open_inference.server_metadata(service)


async def _model_metadata(service: Service, call: Call, message: Any) -> Fields:
    model = open_inference.find_model(service, call, message.name, message.version)
    return open_inference.model_metadata(model)


async def _model_infer(service: Service, call: Call, message: Any) -> Fields:
    model = open_inference.find_model(service, call, message.model_name, message.model_version)
    inputs, wanted = await call.parse(_read_request, model, message)
    outputs = await open_inference.infer(call, model, inputs, wanted)
    largest = max(values.size for _, _, values in outputs)
    raw = mapped(outputs, lambda output: open_inference.raw_bytes(*output[1:]), largest // 16 + 1)
    return {
        "model_name": model.name,
        "model_version": model.version,
        "id": message.id or call.id,
        "outputs": [{"name": n, "datatype": kind, "shape": v.shape} for n, kind, v in outputs],
        "raw_output_contents": raw,
    }


def _read_request(model: ServedClassifier, message: Any) -> tuple[Inputs, list[str]]:
    for name in ("inputs", "outputs"):
        if (count := len(getattr(message, name))) > MAX_TENSORS:
            raise too_long(f"`{name}`", count, "items", MAX_TENSORS, name)
    for tensor in (*message.inputs, *message.outputs):
        open_inference.refuse_extensions(tensor.parameters)
    raw = message.raw_input_contents
    if raw and len(raw) != len(message.inputs):
        raise InvalidRequest(f"{len(message.inputs)} inputs have {len(raw)} raw_input_contents")
    tensors = [
        Tensor(t.name, t.datatype, t.shape, memoryview(raw[at]) if raw else _contents(t))
        for at, t in enumerate(message.inputs)
    ]
    return open_inference.read_inputs(model, tensors), [output.name for output in message.outputs]


def _contents(tensor: Any) -> LongList:
    lists = [items for _, items in tensor.contents.ListFields()]
    return LongList(
        sum(map(len, lists)),
        lambda: (piece for items in lists for piece in pieces_of(items, VALUES_AT_ONCE)),
    )


METHODS: dict[str, tuple[str, Method]] = {
    "ServerLive": ("probe", _server_live),
    "ServerReady": ("probe", _server_ready),
    "ModelReady": ("model_ready", _model_ready),
    "ServerMetadata": ("server_metadata", _server_metadata),
    "ModelMetadata": ("model_metadata", _model_metadata),
    "ModelInfer": ("infer", _model_infer),
}
