"""Hosts one peer: `worker PEER MODEL_FOLDER [OPTION ...]`.

It announces its version when the model is loaded, then answers each job on standard input with
the time that it took, all as lines of JSON. Tokenising is left off the clock, and the output is
never turned into text: both favour the peer.
"""

import importlib
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from benchmarks.compare.peers.job import Job, Peer, Request


def answer(peer: Peer, tokenizer: Tokenizer, order: dict[str, Any]) -> dict[str, float]:
    requests = []
    for fields in order["requests"]:
        prompt = fields["prompt"]
        ids = tokenizer.encode(prompt).ids if isinstance(prompt, str) else prompt
        requests.append(Request(ids, fields["max_tokens"], fields["seed"]))
    started = time.perf_counter()
    outputs = peer.generate(Job(requests, order["clients"], **order["sampling"]))
    seconds = time.perf_counter() - started
    for request, output in zip(requests, outputs, strict=True):
        if len(output) != request.max_tokens:
            raise RuntimeError(f"asked for {request.max_tokens} tokens and got {len(output)}")
    return {
        "seconds": seconds,
        "prompt_tokens": sum(len(request.prompt) for request in requests),
        "output_tokens": sum(len(output) for output in outputs),
    }


def main(peer_name: str, folder: str, *options: str) -> None:
    # Libraries print too, so the answers get the pipe to themselves.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    module = importlib.import_module(f"benchmarks.compare.peers.{peer_name}_peer")
    peer: Peer = module.load(Path(folder), list(options))
    tokenizer = Tokenizer.from_file(str(Path(folder) / "tokenizer.json"))
    print(json.dumps({"version": peer.version}), file=answers)
    for line in sys.stdin:
        print(json.dumps(answer(peer, tokenizer, json.loads(line))), file=answers)


if __name__ == "__main__":
    main(*sys.argv[1:])
