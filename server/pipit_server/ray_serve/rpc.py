"""The gRPC methods, in the form in which Serve's proxy calls them."""

import contextlib
from collections.abc import AsyncGenerator, Callable
from typing import Any

from google.protobuf import message_factory
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message
from ray.serve.grpc_util import RayServegRPCContext

from pipit_server.errors import ServiceError
from pipit_server.rpc import inference, kserve
from pipit_server.rpc.methods import Method, as_headers, failure
from pipit_server.rpc.server import MAX_MESSAGE_BYTES
from pipit_server.service.admission.call import Call
from pipit_server.service.service import Service
from pipit_server.validation import too_long

REPLICA_HEADER = "x-pipit-replica"


def rpc_methods(service: Service, replica: str) -> dict[str, Callable[..., Any]]:
    return {
        rpc.name: _method(service, replica, rpc, *api.METHODS[rpc.name])
        for api in (inference, kserve)
        for rpc in api.DESCRIPTOR.methods
    }


def _method(
    service: Service, replica: str, rpc: MethodDescriptor, endpoint: str, method: Method
) -> Callable[..., Any]:
    response_type = message_factory.GetMessageClass(rpc.output_type)

    # Serve passes the context only to a parameter of this name.
    async def stream(
        request: Message, grpc_context: RayServegRPCContext
    ) -> AsyncGenerator[Message, None]:
        call = Call("grpc", endpoint, as_headers(grpc_context.invocation_metadata()))
        signature = (REPLICA_HEADER, replica)
        try:
            if endpoint != "probe" and (refusal := service.access.refusal(call.headers)):
                service.tracker.count_refusal(call, refusal)
                raise refusal
            with service.tracker.track(call):
                if (size := request.ByteSize()) > MAX_MESSAGE_BYTES:
                    raise too_long("the message", size, "bytes", MAX_MESSAGE_BYTES, None)
                service.tracker.hold_body(call, size)
                reply = await service.catalogue.answer(call, lambda: method(service, call, request))
                grpc_context.set_trailing_metadata([*call.reply_headers, signature])
                if rpc.server_streaming:
                    async for fields in reply:
                        yield response_type(**fields)
                else:
                    yield response_type(**reply)
        except ServiceError as error:
            code, details, metadata = failure(call, error)
            grpc_context.set_code(code)
            grpc_context.set_details(details)
            grpc_context.set_trailing_metadata([*metadata, signature])
            raise

    async def unary(request: Message, grpc_context: RayServegRPCContext) -> Message:
        # Trailers travel only beside a message, which gRPC drops when the status is an error.
        with contextlib.suppress(ServiceError):
            [response] = [response async for response in stream(request, grpc_context)]
            return response
        return response_type()

    return stream if rpc.server_streaming else unary
