"""Pipit's own classifier folder, which docs/classifiers.md specifies.

Every later release must open what this one writes. So the meaning of a key never changes, and
whatever is unknown is refused rather than skipped.
"""

from dataclasses import asdict
from typing import Any, Literal

from pipit_model.checkpoint.config import Config
from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.checkpoint.tensors import StoredTensor, TensorIndex
from pipit_model.classifiers.description import Description
from pipit_model.classifiers.formats import fields
from pipit_model.classifiers.layers import (
    ACTIVATIONS,
    Activation,
    BatchNorm,
    Conv,
    Flatten,
    GlobalPool,
    Layer,
    LayerNorm,
    Linear,
    Pool,
    Reduction,
    Shape,
)
from pipit_model.inputs.pictures import FILTERS, ImageInput
from pipit_model.inputs.tables import CategoryColumn, Column, NumberColumn, TableInput

FORMAT = "pipit-classifier"
VERSION = 1

_REDUCTIONS: dict[str, Reduction] = {"max": "max", "mean": "mean"}
_ROUNDINGS: dict[str, Literal["down", "even"]] = {"down": "down", "even": "even"}
# For each type of layer: the numbers of axes that its input may have, and its keys.
_LAYERS = {
    "linear": ((1,), ("outputs", "bias")),
    "conv": ((3,), ("outputs", "kernel", "stride", "padding", "dilation", "groups", "bias")),
    "batch_norm": ((1, 3), ("epsilon", "weight", "bias")),
    "layer_norm": ((1,), ("epsilon", "weight", "bias")),
    "activation": ((1, 3), ("function",)),
    "pool": ((3,), ("reduce", "kernel", "stride", "padding", "round_up", "count_padding")),
    "global_pool": ((3,), ("reduce",)),
    "flatten": ((1, 3), ()),
}


def compose(
    source: TableInput | ImageInput,
    layers: list[dict[str, Any]],
    labels: list[str],
    threshold: float | None,
    metadata: dict[str, Any],
) -> dict[str, Any]:
    """The contents of config.json."""
    if isinstance(source, ImageInput):
        described = {"type": "image", **asdict(source)}
    else:
        columns = [
            {"type": "number" if isinstance(column, NumberColumn) else "category", **asdict(column)}
            for column in source.columns
        ]
        described = {"type": "table", "columns": columns}
    sigmoid = {"type": "sigmoid", "threshold": threshold}
    return {
        "format": FORMAT,
        "format_version": VERSION,
        "metadata": metadata,
        "labels": labels,
        "output": {"type": "softmax"} if threshold is None else sigmoid,
        "layers": layers,
        "input": described,
    }


def describe(config: Config, index: TensorIndex) -> Description:
    if config.size("format_version") > VERSION:
        raise config.error("format_version", f"at most {VERSION}: upgrade Pipit to open this model")
    fields.allow_only(
        config, "format", "format_version", "metadata", "labels", "output", "layers", "input"
    )
    section = config.section("input")
    is_table = section.choice("type", {"table": True, "image": False})
    source = _table(section) if is_table else _image(section)
    shape: Shape = source.shape
    layers = []
    for number, entry in enumerate(fields.sections(config, "layers")):
        layers.append(layer := _layer(entry, index, f"layers.{number}", shape))
        if min(output := layer.output_shape(shape)) < 1:
            raise CheckpointError(f"{config.path}: layers.{number} leaves nothing of {list(shape)}")
        shape = output
    labels, threshold = fields.texts(config, "labels"), _threshold(config.section("output"))
    if len(labels) < 2 or (threshold is not None and len(labels) != 2):
        raise config.error("labels", "two labels for a sigmoid, and two or more for a softmax")
    if shape != (outputs := (len(labels) if threshold is None else 1,)):
        raise CheckpointError(
            f"{config.path}: the last layer gives {list(shape)}, but {len(labels)} labels and this "
            f"`output` need {list(outputs)}"
        )
    kind: Literal["mlp", "cnn"] = "cnn" if any(isinstance(x, Conv) for x in layers) else "mlp"
    return Description(kind, source, tuple(layers), labels, threshold)


def _threshold(output: Config) -> float | None:
    if not output.choice("type", {"sigmoid": True, "softmax": False}):
        fields.allow_only(output, "type")
        return None
    fields.allow_only(output, "type", "threshold")
    if not 0 < (threshold := fields.real(output, "threshold", 0.5)) < 1:
        raise output.error("threshold", "between 0 and 1")
    return threshold


def _table(section: Config) -> TableInput:
    fields.allow_only(section, "type", "columns")
    table = TableInput(tuple(map(_column, fields.sections(section, "columns"))))
    if len(set(table.names)) < len(table.names):
        raise section.error("columns", "columns with different names")
    return table


def _column(entry: Config) -> Column:
    name = entry.get("name")
    if not isinstance(name, str) or not name:
        raise entry.error("name", "the column's name")
    if entry.choice("type", {"number": True, "category": False}):
        fields.allow_only(entry, "type", "name", "mean", "std", "fill")
        fill = None if entry.get("fill") is None else fields.real(entry, "fill")
        return NumberColumn(name, fields.real(entry, "mean", 0), entry.positive("std", 1), fill)
    fields.allow_only(entry, "type", "name", "categories")
    categories = entry.get("categories")
    if (
        not isinstance(categories, list)
        or not all(isinstance(category, str | None) for category in categories)
        or not 0 < len(categories) == len(set(categories))
    ):
        raise entry.error("categories", "a list of different strings, and perhaps null")
    return CategoryColumn(name, tuple(categories))


def _image(section: Config) -> ImageInput:
    fields.allow_only(section, "type", "shape", "resize", "filter", "mean", "std", "crop_rounding")
    channels, height, width = fields.integers(section, "shape", 3)
    exact = isinstance(section.get("resize"), list)
    image = ImageInput(
        (channels, height, width),
        fields.pair(section, "resize") if exact else section.size("resize"),
        section.choice("filter", {name: name for name in FILTERS}),
        fields.per_channel(section, "mean", channels, 0),
        fields.per_channel(section, "std", channels, 1),
        section.choice("crop_rounding", _ROUNDINGS, "down"),
    )
    return fields.checked_image(section, image)


def _layer(entry: Config, index: TensorIndex, name: str, shape: Shape) -> Layer:
    axes, keys = entry.choice("type", _LAYERS)
    fields.allow_only(entry, "type", *keys)
    kind, inputs = entry.get("type"), shape[0]
    if len(shape) not in axes:
        raise CheckpointError(f"{entry.path}: {name} ({kind}) cannot take the shape {list(shape)}")

    def optional(part: str, size: int) -> StoredTensor | None:
        return index.require(f"{name}.{part}", size) if entry.flag(part, True) else None

    match kind:
        case "linear":
            outputs = entry.size("outputs")
            weight = index.require(f"{name}.weight", outputs, inputs)
            return Linear(weight, optional("bias", outputs))
        case "conv":
            outputs, groups = entry.size("outputs"), entry.size("groups", 1)
            if inputs % groups or outputs % groups:
                raise entry.error("groups", f"a divisor of {inputs} inputs and {outputs} outputs")
            kernel = fields.pair(entry, "kernel")
            top, bottom, left, right = fields.integers(entry, "padding", 4, least=0, default=0)
            return Conv(
                index.require(f"{name}.weight", outputs, inputs // groups, *kernel),
                optional("bias", outputs),
                fields.pair(entry, "stride", default=1),
                (top, bottom, left, right),
                fields.pair(entry, "dilation", default=1),
                groups,
            )
        case "batch_norm":
            return BatchNorm(
                optional("weight", inputs),
                optional("bias", inputs),
                index.require(f"{name}.mean", inputs),
                index.require(f"{name}.variance", inputs),
                entry.positive("epsilon", 1e-5),
            )
        case "layer_norm":
            epsilon = entry.positive("epsilon", 1e-5)
            return LayerNorm(optional("weight", inputs), optional("bias", inputs), epsilon)
        case "activation":
            return Activation(entry.choice("function", {name: name for name in ACTIVATIONS}))
        case "pool":
            return _pool(entry)
        case "global_pool":
            return GlobalPool(entry.choice("reduce", _REDUCTIONS))
    return Flatten()


def _pool(entry: Config) -> Pool:
    kernel, padding = (
        fields.pair(entry, "kernel"),
        fields.pair(entry, "padding", least=0, default=0),
    )
    if any(2 * margin > size for margin, size in zip(padding, kernel, strict=True)):
        raise entry.error("padding", f"at most half of the kernel {list(kernel)}")
    return Pool(
        entry.choice("reduce", _REDUCTIONS),
        kernel,
        fields.pair(entry, "stride"),
        padding,
        entry.flag("round_up", False),
        entry.flag("count_padding", True),
    )
