"""Serves the application with uvicorn, on the caller's event loop."""

import asyncio
import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import uvicorn

from pipit_server.addresses import listen
from pipit_server.config.tls import Tls
from pipit_server.rest.app import create_app
from pipit_server.rest.connection import GuardedConnection
from pipit_server.service.service import Service

# Longer than a load balancer's usual 60 s, so that we never close a connection under it.
_KEEP_ALIVE_SECONDS = 75


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the caller drains both transports together


class RestServer:
    def __init__(self, service: Service, tls: Tls | None) -> None:
        """Raises OSError if it cannot listen on the address."""
        self._socket = listen(service.settings.host, service.settings.port)
        self.port: int = self._socket.getsockname()[1]
        config = uvicorn.Config(
            create_app(service),
            http=partial(GuardedConnection, service.settings.slow_client_seconds),  # type: ignore[arg-type]
            interface="asgi3",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=1,
        )
        config.load()
        self.tls, config.ssl = tls, tls.context if tls else None
        if tls:
            tls.context.sni_callback = self._use_newest_tls
        self._server = _Uvicorn(config)

    def _use_newest_tls(self, connection: Any, *_: object) -> None:
        """Called in each TLS handshake, so that renewed certificates take effect at once."""
        if self.tls:
            connection.context = self.tls.context

    async def start(self) -> None:
        self._serving = asyncio.create_task(self._server.serve([self._socket]))

    async def stop(self) -> None:
        self._server.should_exit = True
        await self._serving
