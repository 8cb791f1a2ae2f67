"""Takes the busy routes straight to their functions.

They parse their own bodies and answer their own errors, so FastAPI's routing and dependency
solving would add nothing but time, which is much of a small classifier's call.
"""

from collections.abc import Iterable

from fastapi import APIRouter, Request
from fastapi.routing import APIRoute
from starlette.types import ASGIApp, Receive, Scope, Send


class Shortcut:
    def __init__(self, app: ASGIApp, routers: Iterable[APIRouter]) -> None:
        """Every POST route of these routers must take only the request, and give a `Handled`."""
        self._app = app
        self._endpoints = {
            route.path: route.endpoint
            for router in routers
            for route in router.routes
            if isinstance(route, APIRoute) and route.methods == {"POST"}
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        endpoint = scope.get("method") == "POST" and self._endpoints.get(scope["path"])
        app = await endpoint(Request(scope)) if endpoint else self._app
        await app(scope, receive, send)
