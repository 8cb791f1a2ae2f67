"""Requests per second for the digits MLP under 32 clients: Pipit against plain FastAPI endpoints.

    python -m benchmarks.mlp

Each endpoint is what one would write by hand: one call to torch, or to ONNX Runtime, for each
request. The contenders alternate, and the table gives medians.
"""

import argparse
import asyncio
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

import uvloop

CLIENTS = 32
ROW = (Path(__file__).parents[1] / "docs/samples/digit.csv").read_text().split()[1]
BODY = f'{{"features": [[{ROW}]], "top_k": 1}}'.encode()
PLAIN = ("torch", "torch-async", "onnxruntime")


def serve_plain(kind: str, port: int) -> None:
    import numpy as np
    import torch
    import uvicorn
    from fastapi import FastAPI
    from pydantic import BaseModel

    from pipit_model.bundled import digits_folder
    from pipit_model.classifiers.checkpoint import ClassifierCheckpoint

    # The speed depends on the shapes alone, so the weights are left random.
    checkpoint = ClassifierCheckpoint.open(digits_folder())
    shapes = [layer.tensors[0].shape for layer in checkpoint.layers if layer.tensors]
    layers = [
        layer for out, inputs in shapes for layer in (torch.nn.Linear(inputs, out), torch.nn.ReLU())
    ]
    model = torch.nn.Sequential(*layers[:-1], torch.nn.Softmax(1)).eval()
    torch.set_num_threads(1)  # more only slow so small a network down
    run: Callable[[Any], Any] = torch.inference_mode()(lambda x: model(torch.from_numpy(x)).numpy())
    if kind == "onnxruntime":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        with tempfile.TemporaryDirectory() as folder:
            path = f"{folder}/mlp.onnx"
            torch.onnx.export(model, (torch.zeros(1, 64),), path, input_names=["x"], verbose=False)
            session = onnxruntime.InferenceSession(path, options)
        run = lambda x: session.run(None, {"x": x})[0]  # noqa: E731

    class Body(BaseModel):
        features: list[list[float]]

    def classify(body: Body) -> dict[str, Any]:
        scores = run(np.array(body.features, np.float32) / 16)
        return {"results": [{"label": str(s.argmax()), "score": float(s.max())} for s in scores]}

    async def classify_on_the_loop(body: Body) -> dict[str, Any]:
        return classify(body)

    app = FastAPI()
    app.post("/classify")(classify_on_the_loop if kind == "torch-async" else classify)
    uvicorn.run(app, host="127.0.0.1", port=port, log_level="warning")


async def requests_per_second(port: int, seconds: float) -> float:
    head = "POST /classify HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
    request = f"{head}Content-Length: {len(BODY)}\r\n\r\n".encode() + BODY
    start = time.perf_counter()

    async def client() -> int:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        answered = 0
        while time.perf_counter() < start + seconds:
            writer.write(request)
            headers = await reader.readuntil(b"\r\n\r\n")
            if not headers.startswith(b"HTTP/1.1 200"):
                raise SystemExit(f"a request failed: {headers!r}")
            await reader.readexactly(int(headers.partition(b"content-length:")[2].split()[0]))
            answered += 1
        writer.close()
        return answered

    counts = await asyncio.gather(*(client() for _ in range(CLIENTS)))
    return sum(counts) / (time.perf_counter() - start)


def start(kind: str) -> tuple[subprocess.Popen[bytes], int]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    pipit = ["pipit_server", "serve", "digits", "--grpc-port", "0"]
    command = pipit if kind == "pipit" else ["benchmarks.mlp", "--serve", kind]
    process = subprocess.Popen(
        [sys.executable, "-m", *command, "--port", str(port)], stdout=subprocess.DEVNULL
    )
    probe_request = urllib.request.Request(
        f"http://127.0.0.1:{port}/classify", BODY, {"Content-Type": "application/json"}
    )
    while process.poll() is None:
        try:
            json.load(urllib.request.urlopen(probe_request))
        except OSError:
            time.sleep(0.2)
        else:
            return process, port
    raise SystemExit(f"{kind} did not start")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", nargs="+", choices=PLAIN, default=PLAIN)
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--serve", choices=PLAIN, help=argparse.SUPPRESS)
    parser.add_argument("--port", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        serve_plain(args.serve, args.port)
        return
    servers, rates = {}, {}
    try:
        for kind in ("pipit", *args.against):
            servers[kind], rates[kind] = start(kind), []
        for _ in range(args.repeats):
            for kind, (_, port) in servers.items():
                rates[kind].append(uvloop.run(requests_per_second(port, args.seconds)))
    finally:
        for process, _ in servers.values():
            process.terminate()
            process.wait()
    for kind, runs in rates.items():
        ratio = statistics.median(rates["pipit"]) / statistics.median(runs)
        spread = f"{min(runs):.0f} to {max(runs):.0f}"
        print(f"{kind:12} {statistics.median(runs):6.0f}/s ({spread})  Pipit is {ratio:.2f}x")


if __name__ == "__main__":
    main()
