"""The soak's callers, and their own count of what happened."""

import asyncio
import base64
import contextlib
import json
import random
import time
from collections import Counter
from dataclasses import dataclass, field

import aiohttp
import grpc

from pipit_proto.v1 import inference_pb2 as pb
from pipit_proto.v1 import inference_pb2_grpc
from tests.support.servers import TRANSPORTS, Refused, as_dict, as_refusal, join

_LOST_SECONDS = 120
_BAD_FIELDS = [
    {"max_tokens": 100_000},
    {"temperature": -1.0},
    {"prompt": ""},
    {"regex": "("},  # only the worker can refuse this one
    {"model": "none"},
]


@dataclass
class Tally:
    outcomes: Counter = field(default_factory=Counter)  # by transport and outcome
    faults: list = field(default_factory=list)
    replies: int = 0  # that got a first token
    prompt_tokens: int = 0
    tokens: int = 0
    tokens_not_read: int = 0  # the most that abandoned streams can have added
    longest_seconds: float = 0
    open_replies: int = 0

    def count(self, *outcomes):
        return sum(n for (_, outcome), n in self.outcomes.items() if outcome in outcomes)


def essence(reply):
    return [reply[name] for name in ("text", "token_ids", "finish_reason")] + [
        [entry["logprob"] for entry in reply.get("logprobs", [])]
    ]


class Caller:
    def __init__(self, http, channel, key, seed, tally):
        self._http, self._stub = http, inference_pb2_grpc.InferenceStub(channel)
        self._key, self._random, self._tally = f"Bearer {key}", random.Random(seed), tally
        self._options = {"metadata": [("authorization", self._key)]}

    async def keep_calling(self, act, cases, until):
        while (began := time.monotonic()) < until:
            transport, outcome = self._random.choice(TRANSPORTS), "lost"
            request, solo = self._random.choice(cases)
            try:
                async with asyncio.timeout(_LOST_SECONDS):
                    outcome = await act(transport, request, solo)
            except Refused as refusal:
                outcome = refusal.type
                if outcome != "overloaded":
                    self._tally.faults.append(f"{transport} {request}: {refusal}")
            except Exception as error:
                self._tally.faults.append(f"{transport} {request} was lost: {error!r}")
            self._tally.outcomes["grpc" if "grpc" in transport else "rest", outcome] += 1
            self._tally.longest_seconds = max(self._tally.longest_seconds, time.monotonic() - began)
            if outcome != "ok" or act == self.classify:
                await asyncio.sleep(self._random.uniform(0.1, 0.5))

    async def generate(self, transport, request, solo):
        if self._random.random() < 0.1:
            return await self._send_bad_input(transport, request)
        leaves = transport in ("sse", "grpc-stream") and self._random.random() < 0.25
        deltas, tally = [], self._tally
        async with contextlib.aclosing(self._deltas(transport, request)) as stream:
            async for delta in stream:
                tally.open_replies += not deltas
                deltas.append(delta)
                if leaves and self._random.random() < 0.2:
                    break
        tally.open_replies -= 1
        ids = [token for delta in deltas for token in delta["token_ids"]]
        tally.replies += 1
        tally.prompt_tokens += solo["usage"]["prompt_tokens"]
        tally.tokens += len(ids)
        if leaves:
            tally.tokens_not_read += len(solo["token_ids"]) - len(ids)
        if (
            ids != solo["token_ids"][: len(ids)]
            if leaves
            else essence(join(deltas)) != essence(solo)
        ):
            tally.faults.append(f"{transport} {request} differs from its solo run: {ids}")
        return "left" if leaves else "ok"

    async def classify(self, transport, request, solo):
        if "grpc" in transport:
            message = pb.ClassifyRequest(
                model=request["model"],
                features=[pb.Row(numbers=row) for row in request.get("features", [])],
                images=[base64.b64decode(image) for image in request.get("images", [])],
            )
            with as_refusal():
                reply = as_dict(await self._stub.Classify(message, **self._options))
        else:
            async with self._post("/classify", request) as response:
                reply = await response.json()
        for got, alone in zip(reply["results"], solo["results"], strict=True):
            # torch's sums depend on the batch, in their last bits.
            if got["label"] != alone["label"] or abs(got["score"] - alone["score"]) > 1e-4:
                self._tally.faults.append(f"{request['model']} gave {got}, and alone {alone}")
        return "ok"

    async def _send_bad_input(self, transport, request):
        request = request | {"ignore_eos": False} | self._random.choice(_BAD_FIELDS)
        try:
            deltas = [delta async for delta in self._deltas(transport, request)]
        except Refused as refusal:
            if refusal.type in ("invalid_request", "model_not_found"):
                return refusal.type
            raise
        self._tally.faults.append(f"{request} was answered: {deltas}")
        return "ok"

    async def _deltas(self, transport, request):
        if transport == "rest":
            async with self._post("/generate", request) as response:
                yield await response.json()
        elif transport == "sse":
            async with self._post("/generate", request | {"stream": True}) as response:
                async for line in response.content:
                    if line.strip():
                        event = json.loads(line.removeprefix(b"data: "))
                        if "error" in event:
                            raise Refused(**event["error"], status=200)
                        yield event
        elif transport == "grpc":
            with as_refusal():
                message = await self._stub.Generate(pb.GenerateRequest(**request), **self._options)
            yield as_dict(message)
        else:
            call = self._stub.GenerateStream(pb.GenerateStreamRequest(**request), **self._options)
            try:
                with as_refusal():
                    while (message := await call.read()) is not grpc.aio.EOF:
                        yield as_dict(message)
            finally:
                call.cancel()

    @contextlib.asynccontextmanager
    async def _post(self, path, body):
        headers = {"authorization": self._key}
        async with self._http.post(path, json=body, headers=headers) as response:
            if response.status != 200:
                raise Refused(**(await response.json())["error"], status=response.status)
            yield response


@contextlib.asynccontextmanager
async def connections(server):
    unlimited = aiohttp.TCPConnector(limit=0)
    async with (
        aiohttp.ClientSession(server.url, connector=unlimited, read_bufsize=1 << 20) as http,
        grpc.aio.insecure_channel(server.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        yield http, channel
