"""What is sent, and what its cost is counted in."""

from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any, Literal, NamedTuple

from benchmarks.front_end.clients import Ask, grpc_clients, http_clients
from pipit_proto.v1 import inference_pb2 as pb
from tests.support.servers import Server

Unit = Literal["token", "event", "request"]

CONTEXT_TOKENS = 1000  # that GPT-2 has room for
_WORK = {"token": 30_000, "event": 2_000, "request": 1_000}  # in one trial
# Below capacity, since a server that has fallen behind is spared its waking for each report.
_STEPS_A_SECOND, _MOST_TOKENS_A_SECOND = 3_000, 40_000
_EVENTS_A_SECOND = 4_000  # slow enough for each token to be an event of its own
_TEXT = "Hello world"
_DIGIT = (Path(__file__).parents[2] / "docs/samples/digit.csv").read_text().split()[1]
_ROW = [float(cell) for cell in _DIGIT.split(",")]


class Case(NamedTuple):
    unit: Unit
    target: str  # a path, or a method of gRPC
    clients: int
    body: Any  # JSON, or a message
    requests: int  # from each client
    tokens: int = 1  # in each reply

    @property
    def title(self) -> str:
        return f"{self.unit} {self.target} {self.clients}"

    def connect(self, server: Server) -> AbstractAsyncContextManager[list[Ask]]:
        if self.target.startswith("/"):
            return http_clients(server.url, self.clients, self.target, self.body)
        return grpc_clients(server.grpc_address, self.clients, self.target, self.body)


def generating(tokens: int, rate: int, *, stream: bool) -> dict[str, Any]:
    """A body for each target. The stand-in takes its rate from the seed."""
    prompt, chat = {"prompt": _TEXT}, {"messages": [{"role": "user", "content": _TEXT}]}
    options: dict[str, Any] = {"max_tokens": tokens, "seed": rate}
    method = "GenerateStream" if stream else "Generate"
    return {
        "/generate": prompt | options | {"stream": stream},
        "/v1/completions": prompt | options | {"stream": stream},
        "/v1/chat/completions": chat | options | {"stream": stream},
        method: getattr(pb, f"{method}Request")(**prompt, **options),
    }


def cases(clients: int) -> Iterator[Case]:
    tokens = min(max(_WORK["token"] // clients, 400), CONTEXT_TOKENS)
    rate = min(_STEPS_A_SECOND * clients, _MOST_TOKENS_A_SECOND)
    for target, body in generating(tokens, rate, stream=False).items():
        yield Case("token", target, clients, body, 1 if clients > 1 else 5, tokens)
    tokens = min(max(_WORK["event"] // clients, 40), CONTEXT_TOKENS)
    for target, body in generating(tokens, _EVENTS_A_SECOND, stream=True).items():
        yield Case("event", target, clients, body, 1, tokens)
    others = {
        "/tokenize": {"prompt": _TEXT},
        "/v1/embeddings": {"input": _TEXT, "encoding_format": "base64"},
        "/classify": {"features": [_ROW], "top_k": 1},
        "Tokenize": pb.TokenizeRequest(prompt=_TEXT),
        "Embed": pb.EmbedRequest(texts=[_TEXT]),
        "Classify": pb.ClassifyRequest(features=[pb.Row(numbers=_ROW)], top_k=1),
    }
    requests = min(_WORK["request"] // clients, 300)
    for target, body in (generating(1, 0, stream=False) | others).items():
        yield Case("request", target, clients, body, requests)
