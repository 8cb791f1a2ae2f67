"""uvicorn and grpc.aio with nothing behind them, which shows the least that a call can cost.

It takes the place of `python -m pipit_server`, and answers `/generate` and gRPC's two methods for
it with fixed bytes. One clock paces all the streams, as one engine would.
"""

import asyncio
import json
import socket
from collections.abc import AsyncIterator
from typing import Any

import grpc
import uvicorn
import uvloop
from starlette.types import Receive, Scope, Send

from pipit_proto.v1 import inference_pb2 as pb

_EVENT = b'data: {"text":" word","token_ids":[1000]}\n\n'
_MESSAGE = pb.GenerateStreamResponse(text=" word", token_ids=[1000]).SerializeToString()


class Clock:
    def __init__(self) -> None:
        self._waiting: list[asyncio.Future[None]] = []
        self._streams = 0

    async def steps(self, count: int, rate: int) -> AsyncIterator[None]:
        """`rate` is in tokens a second for all streams together, and 0 sets no limit."""
        loop = asyncio.get_running_loop()
        self._streams += 1
        for _ in range(count):
            if rate:
                if not self._waiting:
                    loop.call_later(max(self._streams / rate, 0.001), self._tick)
                self._waiting.append(loop.create_future())
                await self._waiting[-1]
            yield
        self._streams -= 1

    def _tick(self) -> None:
        waiting, self._waiting = self._waiting, []
        for step in waiting:
            step.set_result(None)


async def serve() -> None:
    clock = Clock()

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        asked = json.loads((await receive())["body"])
        headers = [] if asked["stream"] else [(b"content-length", b"%d" % len(_EVENT))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        if asked["stream"]:
            async for _ in clock.steps(asked["max_tokens"], asked["seed"]):
                await send({"type": "http.response.body", "body": _EVENT, "more_body": True})
        await send({"type": "http.response.body", "body": b"" if asked["stream"] else _EVENT})

    async def generate(asked: pb.GenerateRequest, context: Any) -> bytes:
        return _MESSAGE

    async def generate_stream(asked: pb.GenerateStreamRequest, context: Any) -> None:
        async for _ in clock.steps(asked.max_tokens, asked.seed):
            await context.write(_MESSAGE)

    methods: dict[str, Any] = {
        "Generate": grpc.unary_unary_rpc_method_handler(generate, pb.GenerateRequest.FromString),
        "GenerateStream": grpc.unary_stream_rpc_method_handler(
            generate_stream, pb.GenerateStreamRequest.FromString
        ),
    }
    handler = grpc.method_handlers_generic_handler("pipit.v1.Inference", methods)
    rpc = grpc.aio.server(handlers=[handler])
    grpc_port = rpc.add_insecure_port("127.0.0.1:0")
    await rpc.start()
    listening = socket.create_server(("127.0.0.1", 0), backlog=1024)
    port = listening.getsockname()[1]
    print(f"  REST  http://127.0.0.1:{port}\n  gRPC  127.0.0.1:{grpc_port}", flush=True)
    quiet: dict[str, Any] = {"access_log": False, "proxy_headers": False, "server_header": False}
    await uvicorn.Server(uvicorn.Config(app, lifespan="off", log_config=None, **quiet)).serve(
        [listening]
    )


if __name__ == "__main__":
    uvloop.run(serve())
