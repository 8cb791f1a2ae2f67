"""Probes, facts about the server, and metrics."""

from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client.exposition import choose_encoder

from pipit_server.service.service import Service

router = APIRouter(tags=["Status"])


@router.head("/health", include_in_schema=False)
@router.get("/health")
async def health() -> dict[str, str]:
    """200 while the process is alive, also during loading."""
    return {"status": "ok"}


@router.head("/ready", include_in_schema=False)
@router.get("/ready", responses={503: {"description": "Loading, restarting or draining."}})
async def ready(request: Request) -> dict[str, str]:
    """200 when requests are being served."""
    request.app.state.service.require_ready()
    return {"status": "ready"}


@router.get("/info")
async def info(request: Request) -> dict[str, Any]:
    """The version, device and kernels, whether seeds are reproducible, and each model's limits."""
    service: Service = request.app.state.service
    return service.info()


@router.get("/metrics", response_class=Response)
async def metrics(request: Request) -> Response:
    """Prometheus metrics."""
    encode, media_type = choose_encoder(request.headers.get("accept", ""))
    return Response(encode(request.app.state.service.metrics.registry), media_type=media_type)
