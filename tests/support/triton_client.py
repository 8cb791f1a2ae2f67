"""Drives a server with the real tritonclient and prints what it saw.

A program of its own, because tritonclient and our stubs define the same protobuf names.
"""

import importlib
import json
import sys
from pathlib import Path

import numpy as np


def main(transport, address, picture, row):
    library = importlib.import_module(f"tritonclient.{transport}")
    client = library.InferenceServerClient(address)

    def infer(model, name, datatype, values, **options):
        tensor = library.InferInput(name, values.shape, datatype)
        tensor.set_data_from_numpy(values)
        return client.infer(model, [tensor], **options)

    rows = np.array([json.loads(row)] * 2, np.float32)
    digits = infer("digits", "features", "FP32", rows)
    only = infer("digits", "x", "FP32", rows, outputs=[library.InferRequestedOutput("index")])
    cat = infer("resnet-50", "images", "BYTES", np.array([Path(picture).read_bytes()], object))
    pixels = infer("resnet-50", "pixels", "FP32", np.zeros((1, 3, 224, 224), np.float32))
    metadata = client.get_model_metadata(
        "digits", **{"as_json": True} if transport == "grpc" else {}
    )
    try:
        infer("digits", "features", "FP32", rows[:, 1:])
        error = None
    except Exception as raised:
        error = str(raised)
    compressed, unknown_route = [], None
    for name in ("gzip", "deflate"):
        option = "compression_algorithm" if transport == "grpc" else "request_compression_algorithm"
        compressed += (
            infer("digits", "x", "FP32", rows, **{option: name}).as_numpy("index").tolist()
        )
    try:
        client.get_model_repository_index()
    except Exception as raised:
        unknown_route = str(raised)
    seen = {
        "compressed": compressed,
        "unknown_route": unknown_route,
        "ready": [
            client.is_server_live(),
            client.is_server_ready(),
            client.is_model_ready("digits"),
        ],
        "shape": list(map(int, metadata["inputs"][0]["shape"])),
        "labels": [label.decode() for label in [*digits.as_numpy("label"), *cat.as_numpy("label")]],
        "score": float(digits.as_numpy("scores")[1, 3]),
        "only": [only.as_numpy("index").tolist(), only.as_numpy("scores")],
        "logits": pixels.as_numpy("logits").shape,
        "error": error,
    }
    print(json.dumps(seen))


if __name__ == "__main__":
    main(*sys.argv[1:])
