"""Speeds through the server's sockets, with this process as the client."""

import statistics
import time
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import torch
import uvloop

from benchmarks.compare.embedding import Batches, ask_pipit, workloads
from benchmarks.front_end.clients import grpc_clients, http_clients, repeat
from benchmarks.gpu_check.models import import_transformers
from benchmarks.gpu_check.subjects import Subject, Workload
from benchmarks.gpu_check.timing import REPEATS, median_seconds
from pipit_proto.v1 import inference_pb2 as pb
from tests.support.servers import Server

_LEAST_COSINE = 0.9999


def time_streams(server: Server, subject: Subject, transport: str) -> dict[Workload, float]:
    """The engine's own workloads, as one streamed call for each stream."""
    return {load: uvloop.run(_rate(server, transport, load)) for load in subject.workloads}


async def _rate(server: Server, transport: str, load: Workload) -> float:
    fields: dict[str, Any] = {"max_tokens": load.new_tokens, "temperature": 0, "ignore_eos": True}
    prompt, seconds = list(range(load.prompt_tokens)), []
    if transport == "gRPC":
        message = pb.GenerateStreamRequest(prompt_token_ids=prompt, **fields)
        connected = grpc_clients(server.grpc_address, load.streams, "GenerateStream", message)
    else:
        body = fields | {"prompt": prompt, "stream": True}
        connected = http_clients(server.url, load.streams, "/generate", body)
    before, tokens = server.metric("generated_tokens_total"), load.streams * load.new_tokens
    async with connected as clients:
        for _ in range(1 + REPEATS):
            start = time.perf_counter()
            await repeat(clients, 1)
            seconds.append(time.perf_counter() - start)
    written = server.metric("generated_tokens_total") - before
    assert written == tokens * len(seconds), "a reply ended early"
    return tokens / statistics.median(seconds[1:])


def time_encoder(server: Server, subject: Subject) -> str:
    """Pipit through HTTP, to sentence-transformers in this process."""
    import_transformers()
    from sentence_transformers import SentenceTransformer

    peer = SentenceTransformer(str(subject.encoder_folder), device="cpu")
    peer.to(subject.device, torch.float16 if subject.on_gpu else torch.float32)
    [described] = server.http.get("/models/encoder/info").json()["models"]
    peer.max_seq_length = described["context_length"]
    loads = {name: x if subject.on_gpu else x[:1] for name, x in workloads(0).items()}
    texts = loads["passages"][0]
    ours = np.array(server.post("/embed", {"inputs": texts, "truncate": True}))
    cosine = (ours * peer.encode(texts, normalize_embeddings=True)).sum(axis=1).min()
    assert cosine >= _LEAST_COSINE, f"the cosine to sentence-transformers' vector is {cosine:.5f}"

    def ask_peer(batches: Batches) -> None:
        for batch in batches:
            peer.encode(batch, batch_size=len(batch))

    ratios = []
    for name, batches in loads.items():
        pipit_seconds = median_seconds(partial(ask_pipit, urlsplit(server.url).port, True, batches))
        ratios.append(f"{name} {median_seconds(partial(ask_peer, batches)) / pipit_seconds:.2f}")
    return f"Pipit's ratio is {', '.join(ratios)}; the goal is 2"
