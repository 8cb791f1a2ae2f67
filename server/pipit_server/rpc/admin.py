"""The methods of pipit.v1.Admin."""

from typing import Any

from pipit_proto.v1 import admin_pb2 as pb
from pipit_server.piecewise.json_text import read_object
from pipit_server.rpc.methods import Fields, Method
from pipit_server.service.admission.call import Call
from pipit_server.service.service import Service

DESCRIPTOR = pb.DESCRIPTOR.services_by_name["Admin"]


async def _load_model(service: Service, call: Call, message: Any) -> Fields:
    service.access.require_admin(call.caller)
    text = (message.options or "{}").encode()
    options = await call.parse(read_object, text, "`options`", "options")
    model = await service.catalogue.load(message.name, options | {"source": message.source})
    return {"model": model.describe()}


async def _unload_model(service: Service, call: Call, message: Any) -> Fields:
    service.access.require_admin(call.caller)
    return {"model": service.catalogue.unload(message.name).describe()}


METHODS: dict[str, tuple[str, Method]] = {
    "LoadModel": ("load_model", _load_model),
    "UnloadModel": ("unload_model", _unload_model),
}
