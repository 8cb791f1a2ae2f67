"""Checks the key in front of all RPCs, so that no new one can forget to."""

from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from pipit_server.rpc.methods import Context, as_headers, failure
from pipit_server.service.admission.call import Call
from pipit_server.service.service import Service

_PROBES = {
    "/grpc.health.v1.Health/Check",
    "/grpc.health.v1.Health/Watch",
    "/inference.GRPCInferenceService/ServerLive",
    "/inference.GRPCInferenceService/ServerReady",
}


class KeyGuard(grpc.aio.ServerInterceptor):
    def __init__(self, service: Service) -> None:
        self._service = service

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        headers = as_headers(handler_call_details.invocation_metadata)
        refusal = self._service.access.refusal(headers)
        if refusal is None or handler_call_details.method in _PROBES:
            return await continuation(handler_call_details)

        async def refuse(messages: object, context: Context) -> None:
            self._service.tracker.count_refusal(call := Call("grpc", "", headers), refusal)
            await context.abort(*failure(call, refusal))

        # This kind can answer any RPC, and reads none of its messages.
        return grpc.stream_stream_rpc_method_handler(refuse)
