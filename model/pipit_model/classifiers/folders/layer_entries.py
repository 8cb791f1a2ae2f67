"""The `layers` of Pipit's own classifier folder."""

from dataclasses import replace
from typing import get_args

from pipit_model.checkpoint.config import Config
from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.checkpoint.tensors import StoredTensor, TensorIndex
from pipit_model.classifiers import layers as kinds
from pipit_model.classifiers.folders import fields
from pipit_model.classifiers.layers import INPUT, Layer, Shape
from pipit_model.kernels.picture_windows import Axis, Function, Reduction, Window

# For each type of layer: the numbers of axes that its input may have, and its keys.
_TYPES = {
    "linear": ((1,), ("outputs", "bias")),
    "conv": ((3,), ("outputs", "kernel", "stride", "padding", "dilation", "groups", "bias")),
    "batch_norm": ((1, 3), ("epsilon", "weight", "bias")),
    "layer_norm": ((1,), ("epsilon", "weight", "bias")),
    "group_norm": ((1, 3), ("groups", "epsilon", "weight", "bias")),
    "activation": ((1, 3), ("function", "slope")),
    "pool": ((3,), ("reduce", "kernel", "stride", "padding", "round_up", "count_padding")),
    "global_pool": ((3,), ("reduce",)),
    "flatten": ((1, 3), ()),
    "unflatten": ((1,), ()),
    "add": ((1, 3), ()),
    "multiply": ((1, 3), ()),
    "concatenate": ((1, 3), ()),
}


def read_layers(config: Config, index: TensorIndex, shape: Shape) -> tuple[list[Layer], Shape]:
    """The layers, and the shape of the last one's result."""
    layers: list[Layer] = []
    shapes = {INPUT: shape}
    for number, entry in enumerate(fields.sections(config, "layers")):
        axes, keys = entry.choice("type", _TYPES)
        fields.allow_only(entry, "type", "inputs", *keys)
        name, kind, inputs = f"layers.{number}", entry.get("type"), _inputs(entry, number)
        first, *others = taken = [shapes[at] for at in inputs or (number - 1,)]
        if len(first) not in axes or not _can_join(kind, first, others):
            listed = " and ".join(str(list(x)) for x in taken)
            raise CheckpointError(f"{entry.path}: {name} ({kind}) cannot take the shape {listed}")
        layers.append(layer := replace(_layer(entry, index, name, first[0]), inputs=inputs))
        shape = shapes[number] = layer.output_shape(*taken)
        if min(shape) < 1:
            raise CheckpointError(f"{config.path}: {name} leaves nothing of {list(first)}")
    return layers, shape


def _inputs(entry: Config, number: int) -> tuple[int, ...]:
    inputs = entry.get("inputs", [])
    if not isinstance(inputs, list) or not all(
        type(source) is int and INPUT <= source < number for source in inputs
    ):
        raise entry.error("inputs", f"numbers of earlier layers, or {INPUT} for the input")
    return tuple(inputs)


def _can_join(kind: str, first: Shape, others: list[Shape]) -> bool:
    if kind == "concatenate":
        return all(other[1:] == first[1:] for other in others)
    if kind in ("add", "multiply"):
        return others in ([first], [(first[0], 1, 1)[: len(first)]])
    return not others


def _layer(entry: Config, index: TensorIndex, name: str, inputs: int) -> Layer:
    def optional(part: str, size: int = inputs) -> StoredTensor | None:
        return index.require(f"{name}.{part}", size) if entry.flag(part, True) else None

    epsilon, groups = entry.positive("epsilon", 1e-5), entry.size("groups", 1)
    match kind := entry.get("type"):
        case "linear":
            outputs = entry.size("outputs")
            weight = index.require(f"{name}.weight", outputs, inputs)
            return kinds.Product(kind, weight, optional("bias", outputs))
        case "conv":
            outputs = entry.size("outputs")
            if inputs % groups or outputs % groups:
                raise entry.error("groups", f"a divisor of {inputs} inputs and {outputs} outputs")
            kernel = fields.pair(entry, "kernel")
            weight = index.require(f"{name}.weight", outputs, inputs // groups, *kernel)
            padding = fields.integers(entry, "padding", 4, least=0, default=0)
            moves = (fields.pair(entry, key, default=1) for key in ("stride", "dilation"))
            down, across = map(Axis, kernel, *moves, padding[::2], padding[1::2])
            return kinds.Product(kind, weight, optional("bias", outputs), Window(down, across))
        case "batch_norm":
            mean, variance = (index.require(f"{name}.{x}", inputs) for x in ("mean", "variance"))
            scale, shift = optional("weight"), optional("bias")
            return kinds.BatchNorm(kind, scale, shift, mean, variance, epsilon)
        case "layer_norm" | "group_norm":
            if inputs % groups:
                raise entry.error("groups", f"a divisor of {inputs} channels")
            return kinds.GroupNorm(kind, optional("weight"), optional("bias"), epsilon, groups)
        case "activation":
            if (function := entry.one_of("function", get_args(Function))) == "leaky_relu":
                return kinds.Activation(kind, function, fields.real(entry, "slope", 0.01))
            fields.allow_only(entry, "type", "inputs", "function")
            return kinds.Activation(kind, function)
        case "pool":
            return _pool(entry)
        case "global_pool":
            return kinds.Pool(kind, entry.one_of("reduce", get_args(Reduction)))
    return Layer(kind)


def _pool(entry: Config) -> kinds.Pool:
    kernel = fields.pair(entry, "kernel")
    padding = fields.pair(entry, "padding", least=0, default=0)
    if any(2 * margin > size for margin, size in zip(padding, kernel, strict=True)):
        raise entry.error("padding", f"at most half of the kernel {list(kernel)}")
    down, across = map(Axis, kernel, fields.pair(entry, "stride"), (1, 1), padding, padding)
    window = Window(down, across, entry.flag("round_up", False))
    reduce = entry.one_of("reduce", get_args(Reduction))
    return kinds.Pool("pool", reduce, window, entry.flag("count_padding", True))
