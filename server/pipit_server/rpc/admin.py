"""The methods of pipit.v1.Admin."""

from collections.abc import AsyncIterator
from typing import Any

from pipit_proto.v1 import admin_pb2 as pb
from pipit_server.rpc.methods import Method
from pipit_server.service.calls import Call
from pipit_server.service.errors import InvalidRequest
from pipit_server.service.json_text import read_json
from pipit_server.service.replies import Fields
from pipit_server.service.service import Service

DESCRIPTOR = pb.DESCRIPTOR.services_by_name["Admin"]


async def _load_model(service: Service, call: Call, message: Any) -> AsyncIterator[Fields]:
    service.access.require_admin(call.caller)
    text = (message.options or "{}").encode()
    options = await call.parse(read_json, text, "`options`", "options")
    if not isinstance(options, dict):
        raise InvalidRequest("`options` must be a JSON object", "options")
    model = await service.load_model(message.name, options | {"source": message.source})
    yield {"model": model.describe()}


async def _unload_model(service: Service, call: Call, message: Any) -> AsyncIterator[Fields]:
    service.access.require_admin(call.caller)
    yield {"model": service.unload_model(message.name).describe()}


METHODS: dict[str, tuple[str, Method]] = {
    "LoadModel": ("load_model", _load_model),
    "UnloadModel": ("unload_model", _unload_model),
}
