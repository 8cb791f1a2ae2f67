"""The gRPC methods, in the form in which Serve's proxy calls them."""

import contextlib
from collections.abc import AsyncGenerator, Callable
from typing import Any, cast

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message
from ray.serve.grpc_util import RayServegRPCContext

from pipit_server.rpc import inference, kserve
from pipit_server.rpc.methods import Context, Method, abort, as_headers
from pipit_server.rpc.server import MAX_MESSAGE_BYTES
from pipit_server.service.errors import ServiceError, TooLarge
from pipit_server.service.service import Service

REPLICA_HEADER = "x-pipit-replica"


def rpc_methods(service: Service, replica: str) -> dict[str, Callable[..., Any]]:
    return {
        rpc.name: _method(service, replica, rpc, *api.METHODS[rpc.name])
        for api in (inference, kserve)
        for rpc in api.DESCRIPTOR.methods
    }


class _Ending:
    """Gives Serve's context the `abort` that it lacks."""

    def __init__(self, context: RayServegRPCContext, replica: str) -> None:
        self._context, self._replica = context, replica

    def set_trailers(self, *metadata: tuple[str, Any]) -> None:
        self._context.set_trailing_metadata([*metadata, (REPLICA_HEADER, self._replica)])

    async def abort(self, code: grpc.StatusCode, details: str, metadata: Any) -> None:
        self._context.set_code(code)
        self._context.set_details(details)
        self.set_trailers(*metadata)


def _method(
    service: Service, replica: str, rpc: MethodDescriptor, endpoint: str, method: Method
) -> Callable[..., Any]:
    response_type = message_factory.GetMessageClass(rpc.output_type)

    # Serve passes the context only to a parameter of this name.
    async def stream(
        request: Message, grpc_context: RayServegRPCContext
    ) -> AsyncGenerator[Message, None]:
        ending = _Ending(grpc_context, replica)
        headers = as_headers(grpc_context.invocation_metadata())
        authorization = headers.get("authorization", "")
        refusal = None if endpoint == "probe" else service.access.refusal(authorization)
        try:
            with service.calls.track("grpc", "access" if refusal else endpoint, headers) as call:
                if refusal:
                    raise refusal
                if (size := request.ByteSize()) > MAX_MESSAGE_BYTES:
                    limit = f"the limit is {MAX_MESSAGE_BYTES:,}"
                    raise TooLarge(f"the message has {size:,} bytes; {limit}")
                service.calls.hold_body(call, size)
                ending.set_trailers(("x-request-id", call.request_id))
                async for fields in method(service, call, request):
                    yield response_type(**fields)
        except ServiceError as error:
            await abort(cast(Context, ending), call, error)
            raise

    async def unary(request: Message, grpc_context: RayServegRPCContext) -> Message:
        # Trailers travel only beside a message, which gRPC drops when the status is an error.
        with contextlib.suppress(ServiceError):
            [response] = [response async for response in stream(request, grpc_context)]
            return response
        return response_type()

    return stream if rpc.server_streaming else unary
