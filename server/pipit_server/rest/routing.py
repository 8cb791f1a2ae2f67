"""How a plain function becomes a route.

It takes the service and the call, and gives JSON values, an async generator of them to stream, or
a Response. If it also has a `request`, that is the JSON body, validated as the annotated type.
"""

import asyncio
import contextlib
import inspect
import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from types import AsyncGeneratorType
from typing import Any, NamedTuple, TypeVar

from fastapi import Response
from fastapi.routing import APIRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from pipit_server.errors import ServiceError
from pipit_server.rest.http_call import MAX_TEXT_BODY_BYTES, MODEL_IN_PATH, HttpCall
from pipit_server.rest.openapi import operation
from pipit_server.rest.responses import ErrorFormat, error_response, native_error
from pipit_server.service.service import Service
from pipit_server.validation import Strict

Function = TypeVar("Function", bound=Callable[..., Awaitable[Any]])
Claim = Callable[[Service, HttpCall], Awaitable[bool]]


class Route(NamedTuple):
    dialect: "Dialect"
    address: str  # the method and the path
    endpoint: str | None
    function: Callable[..., Awaitable[Any]]
    request_type: type[Strict] | None
    claim: Claim | None
    docs: dict[str, Any] | None

    async def reply(self, service: Service, call: HttpCall) -> Any:
        parsed = self.request_type
        body = [await call.parse(parsed.parse, await call.json())] if parsed else []
        return await self.function(service, call, *body)


async def choose_route(service: Service, routes: list[Route], call: HttpCall) -> Route:
    """Of the routes at one address, the first that claims the call, or else the usual one."""
    for route in routes:
        if route.claim and await route.claim(service, call):
            call.endpoint = route.endpoint or ""
            return route
    return next(route for route in routes if not route.claim)


@dataclass(frozen=True)
class Dialect:
    tag: str  # its heading in /docs
    error_format: ErrorFormat = native_error
    max_body_bytes: int = MAX_TEXT_BODY_BYTES
    last_line: bytes = b""  # sent after a stream's last event
    prefix: str | None = None  # an unknown path under this gets an error in this dialect's format
    routes: list[Route] = field(default_factory=list, init=False)

    def route(
        self,
        address: str,
        endpoint: str | None,
        docs: dict[str, Any] | None = None,
        *,
        claim: Claim | None = None,
        is_listed: bool = True,
    ) -> Callable[[Function], Function]:
        """`endpoint` labels it in metrics and logs, which leave out a route without one.

        With a `claim`, it shares another dialect's address, and takes the calls that it claims.
        """

        def add(function: Function) -> Function:
            listed = (docs or {}) if is_listed else None
            request_type = function.__annotations__.get("request")
            self.routes.append(
                Route(self, address, endpoint, function, request_type, claim, listed)
            )
            return function

        return add


class RoutesAtAddress(APIRoute):
    """The routes of one address. FastAPI finds and documents it, and leaves the body to us."""

    def __init__(self, service: Service, routes: list[Route]) -> None:
        self._service, self._routes = service, routes
        self._usual = usual = next(route for route in routes if not route.claim)
        method, path = usual.address.split()
        described = usual, *(route for route in routes if route.claim)
        super().__init__(
            path,
            lambda: None,
            methods=[method],
            name=usual.function.__name__,
            response_class=Response,  # or /docs would show "string" as a reply
            tags=[usual.dialect.tag],
            description="\n\n".join(inspect.getdoc(route.function) or "" for route in described),
            include_in_schema=usual.docs is not None,
            openapi_extra=operation(path, usual.docs or {}),
        )
        self.app = self._serve

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        route, response = self._usual, None
        call = HttpCall(route.endpoint or "", scope, receive, send)
        tracked = self._service.tracker.track(call) if route.endpoint else contextlib.nullcontext()

        async def attempt() -> Any:
            nonlocal route
            if len(self._routes) > 1:
                route = await choose_route(self._service, self._routes, call)
            return await route.reply(self._service, call)

        try:
            with tracked:
                if route.endpoint:
                    await call.read_body(self._service, route.dialect.max_body_bytes)
                reply = await self._service.catalogue.answer(call, attempt)
                if isinstance(reply, AsyncGeneratorType):
                    await call.send_events(reply, route.dialect.last_line)
                elif isinstance(reply, Response):
                    response = reply
                else:
                    await call.send_json(reply)
        except asyncio.CancelledError:
            if call.has_left:
                return
            raise
        except ServiceError as error:
            if call.has_begun_reply:
                await call.send_last_event(route.dialect.error_format(error)[1])
                return
            response = error_response(error, route.dialect.error_format)
        if response is not None:
            response.raw_headers.extend(call.added_headers)
            await response(scope, receive, send)


def with_model_prefix(app: ASGIApp, routes: Mapping[str, list[Route]]) -> ASGIApp:
    """Serves /models/NAME/PATH as PATH with that model, for clients that take only a URL."""
    addresses = [
        address.split()
        for address, (route, *_) in routes.items()
        if "{" not in address and (route.endpoint or address in ("GET /info", "GET /health"))
    ]
    patterns = {}
    for method in ("GET", "POST"):
        paths = "|".join(re.escape(path) for verb, path in addresses if verb == method)
        # NAME may be a hub id, with a slash. Only a POST may end there, and then goes to "/".
        patterns[method] = re.compile(f"/models/(.+?)({paths}{'|' if method == 'POST' else ''})")

    def route(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        pattern = patterns.get(scope.get("method", ""))
        if pattern and (match := pattern.fullmatch(scope["path"])):
            # In place, since the connection still notes in this scope when the body has arrived.
            scope[MODEL_IN_PATH], scope["path"] = match[1], match[2] or "/"
        return app(scope, receive, send)

    return route


def by_exact_path(app: ASGIApp, addresses: list[RoutesAtAddress]) -> ASGIApp:
    """Finds fixed paths in a dict, since FastAPI's router costs a tenth of a short call."""
    exact = {
        (method, routes.path): routes.app
        for routes in addresses
        for method in routes.methods or ()
        if not routes.param_convertors
    }

    def route(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        return exact.get((scope["method"], scope["path"]), app)(scope, receive, send)

    return route
