"""The gRPC transport."""

import contextlib
import json
import math
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import grpc
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from google.rpc import error_details_pb2, status_pb2

from pipit_client import errors
from pipit_client.attempts import Attempts
from pipit_client.endpoint import Endpoint
from pipit_client.results import Fields
from pipit_client.streams import STREAMING, AsyncReplies, Replies
from pipit_proto.v1 import admin_pb2
from pipit_proto.v1 import inference_pb2 as pb
from pipit_proto.v1.admin_pb2_grpc import AdminStub
from pipit_proto.v1.inference_pb2_grpc import InferenceStub

_Stubs = tuple[object, object]  # of Inference and Admin

# For a status without Pipit's details: gRPC's own, a proxy's, or one whose details a proxy dropped.
_BY_CODE: dict[grpc.StatusCode, type[errors.PipitError]] = {
    grpc.StatusCode.INVALID_ARGUMENT: errors.InvalidRequest,
    grpc.StatusCode.UNAUTHENTICATED: errors.Unauthenticated,
    grpc.StatusCode.PERMISSION_DENIED: errors.Forbidden,
    grpc.StatusCode.NOT_FOUND: errors.ModelNotFound,
    grpc.StatusCode.RESOURCE_EXHAUSTED: errors.Overloaded,
    grpc.StatusCode.INTERNAL: errors.Internal,
}
# gRPC's own size limits share RESOURCE_EXHAUSTED with a full queue, so only their words differ.
_OVER_A_SIZE_LIMIT = re.compile(r"larger than max|size exceeds|exceeds maximum size")


class RpcTransport:
    def __init__(self, endpoint: Endpoint) -> None:
        self._url, self._metadata = endpoint.url, tuple(endpoint.headers.items())
        self._channel = _open_channel(grpc, endpoint)
        self._stubs = InferenceStub(self._channel), AdminStub(self._channel)

    def send(self, operation: str, fields: Fields, attempts: Attempts) -> Replies:
        with _typed_errors(self._url, attempts):
            answer = _start(self._stubs, operation, fields, self._metadata, attempts)
            try:
                yield from map(_reply, answer if operation == STREAMING else [answer])
            finally:
                if operation == STREAMING:
                    answer.cancel()

    def close(self) -> None:
        self._channel.close()


class AsyncRpcTransport:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, self._metadata = endpoint, tuple(endpoint.headers.items())
        self._channel: Any = None

    @cached_property
    def _stubs(self) -> _Stubs:
        """Made on first use, because a channel belongs to the event loop that makes it."""
        self._channel = _open_channel(grpc.aio, self._endpoint)
        return InferenceStub(self._channel), AdminStub(self._channel)

    async def send(self, operation: str, fields: Fields, attempts: Attempts) -> AsyncReplies:
        call = _start(self._stubs, operation, fields, self._metadata, attempts)
        try:
            with _typed_errors(self._endpoint.url, attempts):
                if operation == STREAMING:
                    async for message in call:
                        yield _reply(message)
                else:
                    yield _reply(await call)
        finally:
            call.cancel()

    async def close(self) -> None:
        if self._channel:
            await self._channel.close()


def _open_channel(api: Any, endpoint: Endpoint) -> Any:
    """`api` is `grpc` or `grpc.aio`."""
    options = [
        ("grpc.max_receive_message_length", -1),
        # The default keeps to the first address of a name, and so to one pod of a headless Service.
        ("grpc.lb_policy_name", "round_robin"),
        ("grpc.enable_http_proxy", int(not endpoint.is_local)),
        # Calls fail at once between two tries to connect, which by default grow to two minutes.
        ("grpc.initial_reconnect_backoff_ms", 200),
        ("grpc.max_reconnect_backoff_ms", 2000),
    ]
    address = urlsplit(endpoint.url).netloc
    if not endpoint.uses_tls:
        return api.insecure_channel(address, options)
    files = (endpoint.tls_ca, endpoint.tls_key or endpoint.tls_cert, endpoint.tls_cert)
    contents = (Path(file).read_bytes() if file else None for file in files)
    return api.secure_channel(address, grpc.ssl_channel_credentials(*contents), options)


def _start(stubs: _Stubs, method: str, fields: Fields, metadata: Any, attempts: Attempts) -> Any:
    stub, messages = (stubs[0], pb) if hasattr(stubs[0], method) else (stubs[1], admin_pb2)
    request_type = getattr(messages, f"{method}Request")
    request = request_type()
    for name, value in fields.items():  # one by one, so that an error can name the field
        if value == [] and name in ("prompt", "allowed_texts"):  # it would arrive as unset
            raise errors.InvalidRequest(f"`{name}` must not be empty", name)
        try:
            request.MergeFrom(request_type(**_translate(method, name, value)))
        except (TypeError, ValueError, OverflowError, KeyError) as error:
            raise errors.InvalidRequest(f"`{name}` cannot be sent: {error}", name) from None
    return getattr(stub, method)(request, timeout=attempts.seconds_left(), metadata=metadata)


def _translate(method: str, name: str, value: Any) -> Fields:
    match name, value:
        case "prompt", list():
            return {"prompt_token_ids": value}
        case "stop", str():
            value = [value]
        case "allowed_texts", str():
            raise TypeError("it must be a list of texts")
        case "json_schema", _:
            value = json.dumps(value)
        case "logit_bias", dict():
            value = {int(token): bias for token, bias in value.items()}
        case "tools", _:
            value = (_tool(**tool["function"]) for tool in value)
        case "tool_choice", {"function": {"name": tool}}:
            return {"tool_name": tool}
        case "features", _:
            value = map(_row, value)
        case "texts", _ if method == "Classify":
            value = map(_text_item, value)
    return {name: value}


def _tool(name: str, description: str = "", parameters: Any = None, strict: Any = None) -> pb.Tool:
    schema = json.dumps(parameters or {})
    return pb.Tool(name=name, description=description, parameters=schema, strict=bool(strict))


def _text_item(item: Any) -> pb.TextItem:
    texts = item if isinstance(item, list) else [item]
    if len(texts) not in (1, 2) or not all(isinstance(text, str) for text in texts):
        raise TypeError("each must be a text, or a pair of texts")
    return pb.TextItem(text=texts[0], second=texts[1] if texts[1:] else None)


def _row(row: Any) -> pb.Row:
    if isinstance(row, dict):
        return pb.Row(cells={name: _cell(cell) for name, cell in row.items()})
    if any(isinstance(cell, str | bool) for cell in row):
        raise TypeError("over gRPC, a row that holds text must be a dict keyed by column name")
    return pb.Row(numbers=[math.nan if cell is None else cell for cell in row])


def _cell(cell: object) -> pb.Cell:
    if cell is None:
        return pb.Cell()
    if isinstance(cell, int | float) and not isinstance(cell, bool):
        return pb.Cell(number=cell)
    return pb.Cell(text=str(cell))


def _reply(message: Message) -> Fields:
    if isinstance(message, admin_pb2.LoadModelResponse):
        message = message.model  # as REST answers
    if isinstance(message, pb.EmbedResponse):  # MessageToDict would round each value, and slowly
        rows = [{"values": list(e.values), "truncated": e.truncated} for e in message.embeddings]
        return {field.name: value for field, value in message.ListFields()} | {"embeddings": rows}
    return MessageToDict(
        message, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
    )


@contextlib.contextmanager
def _typed_errors(url: str, attempts: Attempts) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise _refusal(error, url, attempts) from None


def _refusal(error: Any, url: str, attempts: Attempts) -> errors.PipitError:
    trailers = dict(iter(error.trailing_metadata() or ()))
    status = status_pb2.Status.FromString(trailers.get("grpc-status-details-bin", b""))
    info, retry = error_details_pb2.ErrorInfo(), error_details_pb2.RetryInfo()
    for detail in status.details:
        for target in (info, retry):
            detail.Unpack(target)  # does nothing unless the type is the same
    if info.domain == "pipit":
        wait = retry.retry_delay.ToMilliseconds() / 1000 or None
        return errors.error_class(info.reason)(status.message, info.metadata.get("param"), wait)
    if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
        return attempts.too_late()
    if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
        return errors.ConnectionFailed(f"no answer from {url}: {error.details()}")
    kind = _BY_CODE.get(error.code(), errors.PipitError)
    if kind is errors.Overloaded and _OVER_A_SIZE_LIMIT.search(error.details() or ""):
        kind = errors.TooLarge
    return kind(f"{url} answered {error.code().name}: {error.details()}")
