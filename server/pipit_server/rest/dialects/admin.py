"""Loading and unloading models while the server runs."""

from typing import Any

from pipit_server.rest.http_call import HttpCall
from pipit_server.rest.openapi import documented
from pipit_server.rest.routing import Dialect
from pipit_server.service.service import Service

dialect = Dialect("Admin")

_LOAD = documented({"From the hub": {"source": "distilbert/distilgpt2", "max_running": 16}})


@dialect.route("PUT /admin/models/{name}", "load_model", _LOAD)
async def load_model(service: Service, call: HttpCall) -> Any:
    """Load a model, or replace the one of this name. Needs the admin key.

    The body has `source` and any other key of a `[models.NAME]` table. Requests that are open
    finish on the version that they began on, and if loading fails, that version stays.
    """
    service.access.require_admin(call.caller)
    model = await service.catalogue.load(call.request.path_params["name"], await call.json())
    return model.describe()


@dialect.route("DELETE /admin/models/{name}", "unload_model")
async def unload_model(service: Service, call: HttpCall) -> Any:
    """Unload a model, whose open requests still finish. Needs the admin key."""
    service.access.require_admin(call.caller)
    return service.catalogue.unload(call.request.path_params["name"]).describe()
