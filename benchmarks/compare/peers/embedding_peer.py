"""An embedding library behind a pipe. A line of batches of texts is answered with its seconds."""

import json
import os
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer

MODEL, ONNX_COPY = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
CORES = len(os.sched_getaffinity(0))

Run = Callable[[list[dict[str, Any]]], object]


def onnx_runtime() -> tuple[str, Run]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = CORES
    session = onnxruntime.InferenceSession(hf_hub_download(ONNX_COPY, "onnx/model.onnx"), options)
    return "onnxruntime", lambda batches: [session.run(None, batch) for batch in batches]


def open_vino(hint: str) -> tuple[str, Run]:
    import openvino

    file = hf_hub_download(ONNX_COPY, "onnx/model.onnx")
    model = openvino.compile_model(file, "CPU", {"PERFORMANCE_HINT": hint})
    queue = openvino.AsyncInferQueue(model)

    def run(batches: list[dict[str, Any]]) -> None:
        for batch in batches:
            if hint == "LATENCY" or len(batch["input_ids"]) == 1:  # a query waits for its answer
                model(batch)
            else:
                queue.start_async(batch)
        queue.wait_all()

    return "openvino", run


def sentence_transformers() -> tuple[str, Run]:
    import torch
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(MODEL, device="cpu").eval()
    torch.set_num_threads(CORES)
    torch.set_grad_enabled(False)
    return "sentence-transformers", lambda batches: [
        model({name: torch.from_numpy(value) for name, value in batch.items()}) for batch in batches
    ]


PEERS: dict[str, Callable[[], tuple[str, Run]]] = {
    "onnxruntime": onnx_runtime,
    "openvino": lambda: open_vino("LATENCY"),
    "openvino-streams": lambda: open_vino("THROUGHPUT"),
    "sentence-transformers": sentence_transformers,
}


def main() -> None:
    (package, run), tokenizer = PEERS[sys.argv[1]](), AutoTokenizer.from_pretrained(MODEL)
    print(json.dumps({"version": f"{package} {version(package)}"}), flush=True)
    for line in sys.stdin:
        batches = [
            dict(
                tokenizer(texts, padding=True, truncation=True, max_length=256, return_tensors="np")
            )
            for texts in json.loads(line)
        ]
        start = time.perf_counter()
        run(batches)
        seconds = time.perf_counter() - start
        tokens = sum(int(np.sum(batch["attention_mask"])) for batch in batches)
        print(json.dumps({"seconds": seconds, "tokens": tokens}), flush=True)


if __name__ == "__main__":
    main()
