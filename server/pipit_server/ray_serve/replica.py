"""One replica: a service and its worker process, behind Ray's proxies."""

import asyncio
import os
from typing import Any

from prometheus_client import CollectorRegistry
from ray import serve
from ray.serve.metrics import Gauge
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pipit_server.config.settings import quieten_libraries
from pipit_server.logs import configure_logging
from pipit_server.ray_serve.options import replica_settings
from pipit_server.ray_serve.rpc import REPLICA_HEADER, rpc_methods
from pipit_server.ray_serve.scaling import LOAD
from pipit_server.rest.app import create_app
from pipit_server.service.service import Service

_MIRROR_SECONDS = 2


class Replica:
    # Serve awaits the constructor, and sends no request until it has returned.
    async def __init__(self, models: list[str], flags: dict[str, Any]) -> None:  # type: ignore[misc]
        quieten_libraries()
        settings = replica_settings(models, flags, os.environ)
        configure_logging(settings.log_format)
        self._id = serve.get_replica_context().replica_id.unique_id
        self._service = Service(settings)
        await self._service.supervisor.start()
        await self._service.catalogue.load_all()
        self._mirroring = asyncio.create_task(_mirror_metrics(self._service.metrics.registry))
        # Serve calls the attribute that has the RPC's name.
        for name, method in rpc_methods(self._service, self._id).items():
            setattr(self, name, method)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        app, header = create_app(self._service), (REPLICA_HEADER.encode(), self._id.encode())

        async def signed_app(scope: Scope, receive: Receive, send: Send) -> None:
            async def sign(message: Message) -> None:
                if message["type"] == "http.response.start":
                    message["headers"] = [*message["headers"], header]
                await send(message)

            if scope["type"] == "http":
                await app(scope, receive, sign)
            else:  # the guards take only requests
                await app.router(scope, receive, send)

        return signed_app

    async def check_health(self) -> None:
        """Serve replaces a replica that fails three in a row, which outlasts a usual restart."""
        self._service.require_ready()

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {LOAD: self._service.metrics.inter_token_load.read()}

    async def __del__(self) -> None:
        """Serve awaits this once the replica's requests have ended, or if it failed to start."""
        if hasattr(self, "_mirroring"):
            self._mirroring.cancel()
        if hasattr(self, "_service"):
            await self._service.supervisor.stop()


async def _mirror_metrics(registry: CollectorRegistry) -> None:
    """Copies our metrics into Ray's, since a scrape through the proxy reaches only one replica.

    Ray exports `pipit_NAME` as `ray_pipit_NAME`, labelled by application, deployment and replica.
    """
    gauges: dict[str, Gauge] = {}
    while True:
        for family in registry.collect():
            for name, labels, value, *_ in family.samples:
                if not name.startswith("pipit_") or name.endswith("_created"):
                    continue
                if name not in gauges:
                    gauges[name] = Gauge(name, family.documentation, tuple(labels))
                gauges[name].set(value, dict(labels))
        await asyncio.sleep(_MIRROR_SECONDS)
