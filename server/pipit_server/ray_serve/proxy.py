"""Adds Pipit's gRPC services to Serve's proxy, and makes it cancel every abandoned stream.

Ray 2.61 cancels a replica's work only if the client leaves while the proxy awaits the replica.
If it leaves during a write, the replica would generate on to `max_tokens`.
"""

import asyncio
import inspect
from collections.abc import Callable
from typing import Any

from pipit_proto.kserve.open_inference_pb2_grpc import add_GRPCInferenceServiceServicer_to_server
from pipit_proto.v1.inference_pb2_grpc import add_InferenceServicer_to_server

Handler = Callable[..., Any]


def add_services(servicer: Any, server: Any) -> None:
    """For `grpc_servicer_functions` in a Serve config."""
    rays_handler = server.service_handler_factory

    def handler(**method: Any) -> Handler:
        handle: Handler = rays_handler(**method)
        return _read_ahead(handle) if inspect.isasyncgenfunction(handle) else handle

    server.service_handler_factory = handler
    try:
        add_InferenceServicer_to_server(servicer, server)
        add_GRPCInferenceServiceServicer_to_server(servicer, server)
    finally:
        server.service_handler_factory = rays_handler


def _read_ahead(stream: Handler) -> Handler:
    """Runs Ray's stream in a task that waits only for the replica, and cancels that task."""

    async def handle(request: Any, context: Any) -> None:
        messages = asyncio.Queue[bytes | None]()  # one reply at the most

        async def read() -> None:
            try:
                async for message in stream(request, context):
                    messages.put_nowait(message)
            finally:
                messages.put_nowait(None)

        reading = asyncio.create_task(read())
        try:
            while (message := await messages.get()) is not None:
                await context.write(message)
            await reading
        finally:
            reading.cancel()

    return handle
