"""Wraps each RPC in a tracked call, and turns the service's errors into statuses."""

import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any

import grpc
from google.protobuf import duration_pb2, message_factory
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import Message
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from pipit_server.errors import InvalidRequest, ServiceError
from pipit_server.piecewise.long_lists import LongList
from pipit_server.rpc import wire
from pipit_server.rpc.transfers import Transfers
from pipit_server.service.admission.call import Call
from pipit_server.service.service import Service

Fields = dict[str, Any]
# Takes the request message, and gives the response's Fields, or a stream of them.
Method = Callable[[Service, Call, Any], Awaitable[Any]]
Context = grpc.aio.ServicerContext[bytes, bytes]


def service_handler(
    service: Service, descriptor: ServiceDescriptor, methods: Mapping[str, tuple[str, Method]]
) -> grpc.GenericRpcHandler:
    """`methods` gives each RPC's endpoint label and its implementation."""
    handlers = {rpc.name: _handler(service, rpc, *methods[rpc.name]) for rpc in descriptor.methods}
    return grpc.method_handlers_generic_handler(descriptor.full_name, handlers)


def as_headers(metadata: Iterable[Any] | None) -> dict[str, str]:
    return {name: value for name, value in metadata or () if isinstance(value, str)}


def failure(call: Call, error: ServiceError) -> tuple[grpc.StatusCode, str, Any]:
    """The code, the details and the trailing metadata that end the call."""
    status = _status(error)
    return status.code, status.details, (*status.trailing_metadata, *call.reply_headers)


def _handler(
    service: Service, rpc: MethodDescriptor, endpoint: str, method: Method
) -> "grpc.RpcMethodHandler[Any, Any]":
    request_type = message_factory.GetMessageClass(rpc.input_type)
    response_type = message_factory.GetMessageClass(rpc.output_type)
    transfers = Transfers(service.settings.slow_client_seconds)

    async def handle(messages: object, context: Context) -> bytes | None:
        response, call = None, Call("grpc", endpoint, as_headers(context.invocation_metadata()))
        try:
            with service.tracker.track(call):
                if (left := context.time_remaining()) is not None:
                    # A little early, since the client rounds up the time that it tells us.
                    call.deadline = time.monotonic() + 0.98 * left - 0.05
                data = await transfers.await_one(context.read())
                if not isinstance(data, bytes):
                    raise InvalidRequest("the call ended without a whole request message")
                service.tracker.hold_body(call, len(data))
                message = await call.parse(wire.decode, request_type, data, call.check)
                del data
                reply = await service.catalogue.answer(call, lambda: method(service, call, message))
                if rpc.server_streaming:
                    async for fields in reply:
                        encoded = await _encode(call, response_type, fields)
                        await transfers.await_one(context.write(encoded))
                else:
                    response = await _encode(call, response_type, reply)
        except ServiceError as error:
            await context.abort(*failure(call, error))
        context.set_trailing_metadata(call.reply_headers)
        return response

    # On the wire one request is a stream of one. Reading it ourselves bounds the wait for it.
    if rpc.server_streaming:
        return grpc.stream_stream_rpc_method_handler(handle)
    return grpc.stream_unary_rpc_method_handler(handle)


async def _encode(call: Call, kind: type[Message], fields: Mapping[str, Any]) -> bytes:
    if LongList not in map(type, fields.values()):
        return kind(**fields).SerializeToString()
    # A piece at a time, so that other replies get their turns.
    parts, encoded = wire.encode_in_parts(kind, fields), []
    while (part := await call.lanes.light.run(call.caller, lambda: next(parts, None))) is not None:
        encoded.append(part)
    return b"".join(encoded)


def _status(error: ServiceError) -> grpc.Status:
    metadata = {"param": error.param} if error.param else {}
    details = [error_details_pb2.ErrorInfo(reason=error.type, domain="pipit", metadata=metadata)]
    if error.retry_seconds:
        delay = duration_pb2.Duration(seconds=error.retry_seconds)
        details.append(error_details_pb2.RetryInfo(retry_delay=delay))
    status = status_pb2.Status(
        code=grpc.StatusCode[error.grpc_code].value[0], message=error.message
    )
    for detail in details:
        status.details.add().Pack(detail)
    return rpc_status.to_status(status)
