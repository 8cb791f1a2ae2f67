"""Loading and unloading models while the server runs."""

from typing import Any

from fastapi import APIRouter, Request, Response

from pipit_server.rest.exchange import Exchange, Handled
from pipit_server.rest.openapi import documented

router = APIRouter(prefix="/admin", tags=["Admin"])

_LOAD = documented(
    {"From the hub": {"source": "distilbert/distilgpt2", "max_running": 16}},
    reply={"name": "small", "kind": "decoder", "version": "0123456789abcdef", "max_running": 16},
)


@router.put("/models/{name}", **_LOAD)
async def load_model(request: Request, name: str) -> Response:
    """Load a model, or replace the one of this name. Needs the admin key.

    The body has `source` and any other key of a `[models.NAME]` table. Requests that are open
    finish on the version that they began on, and if loading fails, that version stays.
    """

    async def load(exchange: Exchange) -> Any:
        exchange.service.access.require_admin(exchange.call.caller)
        return (await exchange.service.load_model(name, await exchange.json())).describe()

    return Handled(request, "load_model", load)


@router.delete("/models/{name}")
async def unload_model(request: Request, name: str) -> Response:
    """Unload a model, whose open requests still finish. Needs the admin key."""

    async def unload(exchange: Exchange) -> Any:
        exchange.service.access.require_admin(exchange.call.caller)
        return exchange.service.unload_model(name).describe()

    return Handled(request, "unload_model", unload)
