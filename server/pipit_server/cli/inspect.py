"""`pipit inspect`: a model's layers, parameters and memory, read from its files' headers."""

import argparse
import re
from typing import TYPE_CHECKING

from pipit_model.formats import FORMATS
from pipit_model.formats.floats import FloatFormat

if TYPE_CHECKING:
    from pipit_model.checkpoint.decoders import DecoderCheckpoint
    from pipit_model.classifiers.checkpoint import ClassifierCheckpoint


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser("inspect", help="print a model's layers, parameters and memory")
    parser.add_argument("model", metavar="MODEL", help="a folder, a Hugging Face id, or digits")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from pipit_model.checkpoint.decoders import DecoderCheckpoint
    from pipit_model.checkpoint.source import locate
    from pipit_model.classifiers.checkpoint import ClassifierCheckpoint, is_classifier

    folder = locate(args.model)
    if is_classifier(folder):
        lines = _classifier(ClassifierCheckpoint.open(folder))
    else:
        lines = _decoder(DecoderCheckpoint.open(folder))
    print(f"{args.model}: " + "\n".join(lines))


def _decoder(checkpoint: "DecoderCheckpoint") -> list[str]:
    spec = checkpoint.spec
    rows = [["layer", "weight", "bias", "parameters"]]
    for name, part in checkpoint.layout.parts():
        shapes = [w.shape[::-1] if part.transposed else w.shape for w in part.weights]
        stacked = (sum(shape[0] for shape in shapes), *shapes[0][1:])  # [out, in]
        bias = str(stacked[0]) if part.biases else ""
        rows.append([name, _shape(stacked), bias, f"{part.parameters:,}"])
    memory = [["dtype", "weights", "KV bytes per token"]] + [
        [
            dtype,
            _bytes(each.bytes_for(checkpoint.parameters)),
            f"{spec.kv_bytes_per_token(each.cache.item_bytes):,}",
        ]
        for dtype, each in FORMATS.items()
    ]
    return [
        f"decoder of {spec.layers} layers, width {spec.width}, {spec.heads} heads "
        f"({spec.kv_heads} for KV), context {spec.context_length:,}"
        + ("" if checkpoint.layout.head else "; the token table is also the head"),
        *_table([*rows, ["total", "", "", f"{checkpoint.parameters:,}"]]),
        *_table(memory),
    ]


def _classifier(checkpoint: "ClassifierCheckpoint") -> list[str]:
    from pipit_model.classifiers.layers import Activation, GlobalPool, Pool, walk
    from pipit_model.classifiers.tables import TableInput

    source = checkpoint.input
    rows = [["layer", "type", "weight", "output", "parameters"]]
    for name, layer, shape in walk(checkpoint.layers, source.shape):
        kind = re.sub("(?<=.)(?=[A-Z])", " ", type(layer).__name__).lower()
        if isinstance(layer, Activation):
            kind = layer.function
        elif isinstance(layer, Pool | GlobalPool):
            kind = kind.replace("pool", f"{layer.reduce} pool")
        weight = _shape(layer.tensors[0].shape) if layer.tensors else ""
        rows.append([name, kind, weight, _shape(shape), f"{layer.parameters:,}"])
    memory = [
        [dtype, _bytes(each.bytes_for(checkpoint.parameters))]
        for dtype, each in FORMATS.items()
        if isinstance(each, FloatFormat)
    ]
    if isinstance(source, TableInput):
        takes = f"{len(source.names)} columns: {_some(source.names)}"
    else:
        takes = f"pictures, as {_shape(source.shape)}"
    threshold = checkpoint.threshold
    return [
        f"{checkpoint.kind} classifier",
        f"input: {takes}",
        f"output: {'softmax' if threshold is None else f'sigmoid above {threshold}'}, "
        f"{len(checkpoint.labels)} labels: {_some(checkpoint.labels)}",
        *_table([*rows, ["total", "", "", "", f"{checkpoint.parameters:,}"]]),
        *_table([["dtype", "weights"], *memory]),
    ]


def _table(rows: list[list[str]]) -> list[str]:
    """A blank line, then the rows with their last column aligned to the right."""
    *sizes, last = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["", *("  ".join([*map(str.ljust, row, sizes), row[-1].rjust(last)]) for row in rows)]


def _shape(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape))


def _bytes(count: int) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"


def _some(names: tuple[str, ...]) -> str:
    shown = names if len(names) <= 12 else (*names[:3], "...")
    return ("; " if any("," in name for name in shown) else ", ").join(shown)
