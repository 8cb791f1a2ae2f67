"""The two clients. They differ only in how they wait: calls.py says what they send."""

import asyncio
import inspect
import time
from collections.abc import Callable, Coroutine
from contextlib import AbstractAsyncContextManager, AbstractContextManager, aclosing, closing
from pkgutil import resolve_name
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, Unpack, get_args

from pipit_client import calls
from pipit_client.attempts import Attempts
from pipit_client.endpoint import DEFAULT_URL, Endpoint, File
from pipit_client.errors import PipitError
from pipit_client.options import Chat, GenerateOptions, Prompt, generate_fields
from pipit_client.results import Fields
from pipit_client.streams import STREAMING, AsyncReplies, AsyncStream, Replies, Stream

P = ParamSpec("P")
T = TypeVar("T")
S = TypeVar("S", Stream, AsyncStream)


class _BaseClient(Generic[S]):
    # For REST and for gRPC. They are named and not imported, so that only the one in use is loaded.
    _transports: tuple[str, str]
    _stream_type: type[S]
    _send: Callable[..., Any]

    def __init__(
        self,
        url: str = DEFAULT_URL,
        *,
        api_key: str | None = None,
        timeout: float = 600,
        retries: int = 2,
        tls_ca: File | None = None,
        tls_cert: File | None = None,
        tls_key: File | None = None,
    ) -> None:
        self._attempts = Attempts(timeout, retries)
        endpoint = Endpoint(url, api_key or "", tls_ca, tls_cert, tls_key)
        self._transport = resolve_name(self._transports[endpoint.uses_grpc])(endpoint)

    def stream(
        self,
        prompt: Prompt | Chat,
        *,
        model: str | None = None,
        timeout: float | None = None,
        **options: Unpack[GenerateOptions],
    ) -> S:
        """As `generate` or `chat`, but gives the reply as it grows."""
        fields = generate_fields(prompt, model, options)
        return self._stream_type(self._send(STREAMING, fields, timeout))


def _blocking(prepare: Callable[P, calls.Prepared[T]]) -> Callable[Concatenate["Client", P], T]:
    def method(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        call = prepare(*args, **kwargs)
        [reply] = self._send(call.operation, call.fields, call.timeout)
        return call.read(reply)

    return _documented(method, prepare)


def _awaitable(
    prepare: Callable[P, calls.Prepared[T]], *, reads_files: bool = False
) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, T]]:
    async def method(self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> T:
        if reads_files:
            call = await asyncio.to_thread(prepare, *args, **kwargs)
        else:
            call = prepare(*args, **kwargs)
        [reply] = [reply async for reply in self._send(call.operation, call.fields, call.timeout)]
        return call.read(reply)

    return _documented(method, prepare)


def _documented(method: T, prepare: Callable[..., Any]) -> T:
    """Gives `help` and `inspect` the name, text, arguments and result of the call in calls.py."""
    given = inspect.signature(prepare)
    self = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    [result] = get_args(given.return_annotation)
    signature = inspect.Signature([self, *given.parameters.values()], return_annotation=result)
    vars(method)["__signature__"] = signature
    for attribute in ("__name__", "__qualname__", "__doc__"):
        setattr(method, attribute, getattr(prepare, attribute))
    return method


class Client(_BaseClient[Stream], AbstractContextManager["Client"]):
    """Calls a Pipit server. Threads may share one.

    The URL's scheme picks the transport: http, https, grpc or grpcs. `timeout` is the seconds that
    a call may take, with its retries. A call that is refused as overloaded or unavailable is tried
    `retries` more times. `tls_ca` replaces the system's authorities, and `tls_cert` and `tls_key`
    identify this client. Without `model`, a call gets the first model that can take its input.
    """

    _transports = "pipit_client.rest:RestTransport", "pipit_client.rpc:RpcTransport"
    _stream_type = Stream

    generate = _blocking(calls.generate)
    chat = _blocking(calls.chat)
    tokenize = _blocking(calls.tokenize)
    detokenize = _blocking(calls.detokenize)
    classify = _blocking(calls.classify)
    classify_texts = _blocking(calls.classify_texts)
    embed = _blocking(calls.embed)
    rerank = _blocking(calls.rerank)
    models = _blocking(calls.models)
    load_model = _blocking(calls.load_model)
    unload_model = _blocking(calls.unload_model)

    def close(self) -> None:
        self._transport.close()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _send(self, operation: str, fields: Fields, limit: float | None) -> Replies:
        attempts = self._attempts.for_call(limit)
        while True:
            try:
                with closing(self._transport.send(operation, fields, attempts)) as replies:
                    for reply in replies:
                        attempts.forbid_retries()
                        yield reply
                return
            except PipitError as error:
                time.sleep(attempts.pause_after(error))


class AsyncClient(_BaseClient[AsyncStream], AbstractAsyncContextManager["AsyncClient"]):
    """`Client` for asyncio. Cancelling a task cancels its request on the server."""

    _transports = "pipit_client.rest:AsyncRestTransport", "pipit_client.rpc:AsyncRpcTransport"
    _stream_type = AsyncStream

    generate = _awaitable(calls.generate)
    chat = _awaitable(calls.chat)
    tokenize = _awaitable(calls.tokenize)
    detokenize = _awaitable(calls.detokenize)
    classify = _awaitable(calls.classify, reads_files=True)
    classify_texts = _awaitable(calls.classify_texts)
    embed = _awaitable(calls.embed)
    rerank = _awaitable(calls.rerank)
    models = _awaitable(calls.models)
    load_model = _awaitable(calls.load_model)
    unload_model = _awaitable(calls.unload_model)

    async def close(self) -> None:
        await self._transport.close()

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _send(self, operation: str, fields: Fields, limit: float | None) -> AsyncReplies:
        attempts = self._attempts.for_call(limit)
        while True:
            try:
                async with aclosing(self._transport.send(operation, fields, attempts)) as replies:
                    async for reply in replies:
                        attempts.forbid_retries()
                        yield reply
                return
            except PipitError as error:
                await asyncio.sleep(attempts.pause_after(error))
