"""The gRPC server, with health checks and reflection."""

import asyncio
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from pipit_server.addresses import join_address, listen
from pipit_server.config.tls import Tls
from pipit_server.rpc import admin, inference, kserve
from pipit_server.rpc.guards import KeyGuard
from pipit_server.rpc.methods import service_handler
from pipit_server.service.service import Service

MAX_MESSAGE_BYTES = 64 << 20

_OPTIONS = [
    ("grpc.so_reuseport", 0),  # or a second server would silently share the port
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", -1),
]
_APIS = (inference, kserve, admin)
_STATUS = health_pb2.HealthCheckResponse


class RpcServer:
    def __init__(self, service: Service, tls: Tls | None) -> None:
        """Raises OSError if it cannot listen on the address."""
        self._service, self.tls = service, tls
        guards = [KeyGuard(service)] if service.access.needs_key else []
        self._server = grpc.aio.server(interceptors=guards, options=_OPTIONS)
        self._server.add_generic_rpc_handlers(
            [service_handler(service, api.DESCRIPTOR, api.METHODS) for api in _APIS]
        )
        self._names = [api.DESCRIPTOR.full_name for api in _APIS]
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection(
            [*self._names, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server
        )
        host, port = service.settings.host, service.settings.grpc_port
        # gRPC would log the cause and raise without it.
        listen(host, port).close()
        try:
            self.port = self._bind(join_address(host, port), tls)
        except RuntimeError as error:
            raise OSError(str(error)) from None

    async def start(self) -> None:
        self._reporting = asyncio.create_task(self._report_health())
        await self._server.start()

    async def stop(self) -> None:
        self._reporting.cancel()
        await self._server.stop(grace=1)

    def _bind(self, address: str, tls: Tls | None) -> int:
        if tls is None:
            return self._server.add_insecure_port(address)
        in_use = tls

        def newest() -> grpc.ServerCertificateConfiguration | None:
            """gRPC asks before each handshake. None keeps what it has."""
            nonlocal in_use
            if self.tls is None or self.tls is in_use:
                return None
            in_use = self.tls
            return _certificates(in_use)

        is_mutual = tls.client_authorities is not None
        fetch: Any = newest  # gRPC's stubs forget that it may give None
        credentials = grpc.dynamic_ssl_server_credentials(_certificates(tls), fetch, is_mutual)
        return self._server.add_secure_port(address, credentials)

    async def _report_health(self) -> None:
        while True:
            self._service.readiness_changed.clear()
            status = _STATUS.NOT_SERVING if self._service.why_not_ready else _STATUS.SERVING
            for name in ("", *self._names):
                await self._health.set(name, status)
            await self._service.readiness_changed.wait()


def _certificates(tls: Tls) -> grpc.ServerCertificateConfiguration:
    pairs = [(tls.key, tls.certificates)]
    return grpc.ssl_server_certificate_configuration(pairs, tls.client_authorities)
