"""Wraps each RPC in a tracked call, and turns the service's errors into statuses."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

import grpc
from google.protobuf import duration_pb2, message_factory
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from pipit_server.service.calls import Call
from pipit_server.service.errors import InvalidRequest, ServiceError
from pipit_server.service.service import Service

# Takes the request message, and yields each response's fields. A unary method yields once.
Method = Callable[[Service, Call, Any], AsyncIterator[Mapping[str, Any]]]
_Context = grpc.aio.ServicerContext[bytes, bytes]

_CODES = {
    "invalid_request": grpc.StatusCode.INVALID_ARGUMENT,
    "model_not_found": grpc.StatusCode.NOT_FOUND,
    "too_large": grpc.StatusCode.INVALID_ARGUMENT,  # a retry cannot help
    "overloaded": grpc.StatusCode.RESOURCE_EXHAUSTED,
    "internal": grpc.StatusCode.INTERNAL,
    "unavailable": grpc.StatusCode.UNAVAILABLE,
    "deadline_exceeded": grpc.StatusCode.DEADLINE_EXCEEDED,
}


def service_handler(
    service: Service, descriptor: ServiceDescriptor, methods: Mapping[str, tuple[str, Method]]
) -> grpc.GenericRpcHandler:
    """`methods` gives each RPC's endpoint label and its implementation."""
    handlers = {rpc.name: _handler(service, rpc, *methods[rpc.name]) for rpc in descriptor.methods}
    return grpc.method_handlers_generic_handler(descriptor.full_name, handlers)


def _handler(
    service: Service, rpc: MethodDescriptor, endpoint: str, method: Method
) -> "grpc.RpcMethodHandler[Any, Any]":
    request_type = message_factory.GetMessageClass(rpc.input_type)
    response_type = message_factory.GetMessageClass(rpc.output_type)

    async def handle(data: bytes, context: _Context) -> bytes | None:
        response = None
        try:
            with service.calls.track("grpc", endpoint) as call:
                async for fields in method(service, call, _decode(request_type, data)):
                    response = response_type(**fields).SerializeToString()
                    if rpc.server_streaming:
                        await _write(context, response)
        except ServiceError as error:
            await context.abort_with_status(_status(error))
        return None if rpc.server_streaming else response

    if rpc.server_streaming:
        return grpc.unary_stream_rpc_method_handler(handle)
    return grpc.unary_unary_rpc_method_handler(handle)


def _decode(request_type: type[Message], data: bytes) -> Message:
    """Here and not in gRPC, which would call a bad message an internal error."""
    try:
        return request_type.FromString(data)
    except DecodeError as error:
        raise InvalidRequest(f"the message is damaged, or its text is not UTF-8: {error}") from None


async def _write(context: _Context, response: bytes) -> None:
    try:
        await context.write(response)
    except (grpc.aio.BaseError, asyncio.InvalidStateError) as error:
        raise asyncio.CancelledError from error  # the client left just before we were told


def _status(error: ServiceError) -> grpc.Status:
    metadata = {"param": error.param} if error.param else {}
    details = [error_details_pb2.ErrorInfo(reason=error.type, domain="pipit", metadata=metadata)]
    if error.retry_seconds:
        delay = duration_pb2.Duration(seconds=error.retry_seconds)
        details.append(error_details_pb2.RetryInfo(retry_delay=delay))
    status = status_pb2.Status(code=_CODES[error.type].value[0], message=error.message)
    for detail in details:
        status.details.add().Pack(detail)
    return rpc_status.to_status(status)
