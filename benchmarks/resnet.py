"""ResNet-50 in Pipit, eager torch and ONNX Runtime: images per second, taken in turns.

Needs transformers, onnx, onnxscript and onnxruntime. Run it on an otherwise idle machine.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import ResNetForImageClassification

from pipit_model.checkpoint.source import locate
from pipit_model.classifiers.checkpoint import ClassifierCheckpoint
from pipit_model.classifiers.network import ClassifierNetwork
from pipit_model.inputs.pictures import ImageInput
from pipit_model.kernels.definitions import CPU
from pipit_model.kernels.selection import choose_kernels
from pipit_server.engine.host import keep_freed_blocks
from pipit_server.kinds import checkpoint_type

Contender = Callable[[torch.Tensor], torch.Tensor]

_PHOTO = Path(__file__).parents[1] / "docs/samples/cat.jpg"


def in_pipit(checkpoint: ClassifierCheckpoint, dtype: str, threads: int) -> Contender:
    network = ClassifierNetwork(checkpoint, choose_kernels(CPU, dtype, threads))
    return lambda x: torch.as_tensor(network(x.numpy()))


def onnx_runtime(model: Any, example: torch.Tensor, path: Path, threads: int) -> Contender:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    if not path.exists():
        batch = {0: torch.export.Dim("batch")}
        torch.onnx.export(model, (example,), path, dynamic_shapes=(batch,), verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Its threads would otherwise keep spinning into the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda x: torch.from_numpy(session.run(None, {name: x.numpy()})[0])


def race(contenders: dict[str, Contender], x: torch.Tensor, rounds: int) -> None:
    expected = contenders["torch eager"](x)
    for name, run in contenders.items():  # which also warms each of them up
        tolerance = 0.1 if name.endswith("int16") else 1e-3
        torch.testing.assert_close(run(x), expected, atol=tolerance, rtol=1e-3)
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            time.sleep(0.02)  # lets the last one's threads fall asleep
            start = time.perf_counter()
            run(x)
            rates[name].append(len(x) / (time.perf_counter() - start))
    for name, values in rates.items():
        median = statistics.median(values)
        print(
            f"batch {len(x)}  {name:<13}{median:6.1f} images/s ({min(values):.1f} to "
            f"{max(values):.1f})  {median / statistics.median([*rates.values()][-1]):.2f}x the last"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="microsoft/resnet-50")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=7, help="at batch 8; batch 1 gets 3 times")
    parser.add_argument("--onnx", type=Path, help="keep the exported graph here, and reuse it")
    parser.add_argument("--no-onnx", action="store_true", help="leave ONNX Runtime out")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    folder = locate(args.model, checkpoint_type)
    keep_freed_blocks()  # as the worker does
    start = time.perf_counter()
    checkpoint = ClassifierCheckpoint.open(folder)
    pipit = in_pipit(checkpoint, "float32", args.threads)
    print(f"Pipit loaded in {time.perf_counter() - start:.2f} s; {args.threads} threads")
    model = ResNetForImageClassification.from_pretrained(folder).eval()
    assert isinstance(checkpoint.input, ImageInput)
    photo = torch.as_tensor(checkpoint.input.decode(_PHOTO.read_bytes()))  # [3, side, side]
    x = torch.stack([side.rot90(n, (1, 2)) for side in (photo, photo.flip(2)) for n in range(4)])
    contenders: dict[str, Contender] = {
        "Pipit": pipit,
        "Pipit, int16": in_pipit(checkpoint, "int16", args.threads),
        "torch eager": lambda x: model(x).logits,
    }
    with tempfile.TemporaryDirectory() as scratch:
        if not args.no_onnx:
            path = args.onnx or Path(scratch) / "resnet.onnx"
            contenders["ONNX Runtime"] = onnx_runtime(model, x, path, args.threads)
        with torch.inference_mode():
            race(contenders, x[:1], 3 * args.rounds)
            race(contenders, x, args.rounds)


if __name__ == "__main__":
    main()
