"""Probes, facts about the server, and metrics."""

from typing import Any

from fastapi import Response
from prometheus_client.exposition import choose_encoder

from pipit_server.rest.http_call import HttpCall
from pipit_server.rest.routing import Dialect
from pipit_server.service.service import Service

dialect = Dialect("Status")


@dialect.route("HEAD /health", None, is_listed=False)
@dialect.route("GET /health", None)
async def health(service: Service, call: HttpCall) -> Any:
    """200 while the process is alive, also during loading."""
    return {"status": "ok"}


@dialect.route("HEAD /ready", None, is_listed=False)
@dialect.route("GET /ready", None)
async def ready(service: Service, call: HttpCall) -> Any:
    """200 when requests are being served, and 503 while loading, restarting or draining."""
    service.require_ready()
    return {"status": "ready"}


@dialect.route("GET /info", None)
async def info(service: Service, call: HttpCall) -> Any:
    """The version, device and kernels, whether seeds are reproducible, and each model's limits."""
    await service.catalogue.discover()
    return service.info(call)


@dialect.route("GET /metrics", None, {"responses": {"200": {"content": {"text/plain": {}}}}})
async def metrics(service: Service, call: HttpCall) -> Response:
    """Prometheus metrics."""
    encode, media_type = choose_encoder(call.headers.get("accept", ""))
    return Response(encode(service.metrics.registry), media_type=media_type)
