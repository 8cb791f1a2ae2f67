"""ResNets as transformers, timm and torchvision store them. The last two share their names."""

import re
from dataclasses import replace
from itertools import count, takewhile

from pipit_model.checkpoint.config import Config
from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.checkpoint.labels import SINGLE_LABEL
from pipit_model.checkpoint.tensors import StoredTensor, TensorIndex
from pipit_model.classifiers.folders import fields, resnet_inputs
from pipit_model.classifiers.layers import Activation, BatchNorm, Description, Layer, Pool, Product
from pipit_model.kernels.picture_windows import Axis, Window

_RELU = Activation("activation", "relu")
_STEM_POOL = Pool("pool", "max", Window(Axis(3, 2, 1, 1, 1), Axis(3, 2, 1, 1, 1)))
_EPSILON = 1e-5
# Some of timm's other ResNets have the very same tensors, and blur or pool differently.
_PLAIN_TIMM = re.compile(r"(tv_|gluon_)?(resnet\d+|wide_resnet\d+_2|resnext\d+_\d+x\d+d)")
_WRAPPERS = ("", "module.", "model.", "timm_model.", "_orig_mod.")

_Names = tuple[str, str]  # of a convolution and of its batch norm


def state_dict_prefix(index: TensorIndex) -> str | None:
    """What precedes torchvision's names in these weights; None if they are not a ResNet's."""
    return next((p for p in _WRAPPERS if f"{p}layer1.0.conv1.weight" in index), None)


def describe(config: Config, index: TensorIndex) -> Description:
    """Widths come from the tensors, which are checked against each other."""
    stem, blocks, head = plan(config, index)
    width, channels = _stored(index, f"{stem[0]}.weight", 4).shape[:2]
    layers: list[Layer] = [*_conv_and_norm(index, stem, channels, 2), _RELU, _STEM_POOL]
    for main, shortcut, strides in blocks:
        width = _add_block(layers, index, main, shortcut, strides, width)
    outputs = _stored(index, f"{head}.weight", 2).shape[0]
    weight = index.require(f"{head}.weight", outputs, width)
    last = Product("linear", weight, index.require(f"{head}.bias", outputs))
    layers += Pool("global_pool", "mean"), Layer("flatten"), last
    return Description(
        "resnet",
        resnet_inputs.preprocessing(config, channels),
        tuple(layers),
        resnet_inputs.labels(config, outputs),
        0.5 if outputs == 1 else None,
    )


# The stem; each block's convolutions, shortcut and strides; the head.
_Plan = tuple[_Names, list[tuple[list[_Names], _Names, list[int]]], str]


def plan(config: Config, index: TensorIndex) -> _Plan:
    """Without weights, this still refuses an unsupported config."""
    if config.get("model_type") == "resnet":
        return _transformers(config)
    return _torchvision(config, index)


def _transformers(config: Config) -> _Plan:
    config.one_of("hidden_act", ["relu"], "relu")
    config.one_of("problem_type", [SINGLE_LABEL], SINGLE_LABEL)
    convs = config.choice("layer_type", {"basic": 2, "bottleneck": 3}, "bottleneck")
    strided = int(convs == 3 and not config.flag("downsample_in_bottleneck", False))
    listed = config.get("depths")
    depths = fields.integers(config, "depths", len(listed) if isinstance(listed, list) else 4)

    def names(prefix: str) -> _Names:
        return f"resnet.{prefix}.convolution", f"resnet.{prefix}.normalization"

    blocks = []
    for stage, depth in enumerate(depths):
        for number in range(depth):
            at = f"encoder.stages.{stage}.layers.{number}"
            halves = not number and (stage > 0 or config.flag("downsample_in_first_stage", False))
            main = [names(f"{at}.layer.{conv}") for conv in range(convs)]
            strides = [2 if halves and conv == strided else 1 for conv in range(convs)]
            blocks.append((main, names(f"{at}.shortcut"), strides))
    return names("embedder.embedder"), blocks, "classifier.1"


def _torchvision(config: Config, index: TensorIndex) -> _Plan:
    if not _PLAIN_TIMM.fullmatch(str(config.get("architecture", "resnet50"))):
        raise config.error("architecture", "a plain ResNet, wide ResNet or ResNeXt, like resnet50")
    config.refuse("model_args")
    config.one_of("global_pool", ["avg"], "avg")
    prefix = state_dict_prefix(index) or ""
    convs = 3 if f"{prefix}layer1.0.conv3.weight" in index else 2
    blocks = []
    for stage in range(1, 5):
        places = (f"{prefix}layer{stage}.{number}" for number in count())
        present = list(takewhile(lambda at: f"{at}.conv1.weight" in index, places))
        for number, at in enumerate(present or [f"{prefix}layer{stage}.0"]):
            main = [(f"{at}.conv{conv}", f"{at}.bn{conv}") for conv in range(1, convs + 1)]
            halves = stage > 1 and not number
            strides = [2 if halves and conv == convs - 2 else 1 for conv in range(convs)]
            blocks.append((main, (f"{at}.downsample.0", f"{at}.downsample.1"), strides))
    return (f"{prefix}conv1", f"{prefix}bn1"), blocks, f"{prefix}fc"


def _add_block(
    layers: list[Layer],
    index: TensorIndex,
    names: list[_Names],
    shortcut: _Names,
    strides: list[int],
    inputs: int,
) -> int:
    """Appends a residual block to `layers`, and returns the number of its output channels."""
    start, width = len(layers) - 1, inputs
    for pair, stride in zip(names, strides, strict=True):
        conv, norm = _conv_and_norm(index, pair, width, stride)
        layers += conv, norm, _RELU
        width = conv.weight.shape[0]
    layers.pop()
    summed = len(layers) - 1, start
    if width != inputs or max(strides) > 1:
        index.require(f"{shortcut[0]}.weight", width, inputs, 1, 1)
        conv, norm = _conv_and_norm(index, shortcut, inputs, max(strides))
        layers += replace(conv, inputs=(start,)), norm
        summed = summed[0], len(layers) - 1
    layers += Layer("add", inputs=summed), _RELU
    return width


def _conv_and_norm(
    index: TensorIndex, names: _Names, inputs: int, stride: int
) -> tuple[Product, BatchNorm]:
    conv, norm = names
    weight = _stored(index, f"{conv}.weight", 4)
    outputs, per_group, height, width = weight.shape
    groups, rest = divmod(inputs, per_group)
    if rest or outputs % groups or height != width or not height % 2:
        raise CheckpointError(
            f"{weight.path}: `{weight.name}` has shape {list(weight.shape)}, which is not an odd, "
            f"square kernel over {inputs} channels"
        )
    scale, shift, mean, variance = (
        index.require(f"{norm}.{part}", outputs)
        for part in ("weight", "bias", "running_mean", "running_var")
    )
    axis = Axis(height, stride, 1, height // 2, height // 2)
    product = Product("conv", weight, None, Window(axis, axis))
    return product, BatchNorm("batch_norm", scale, shift, mean, variance, _EPSILON)


def _stored(index: TensorIndex, name: str, axes: int) -> StoredTensor:
    """The floating-point tensor of this name, whatever its sizes."""
    tensor = index.require(name, *(index.tensors[name].shape if name in index else ()))
    if len(tensor.shape) != axes or not all(tensor.shape):
        raise CheckpointError(
            f"{tensor.path}: `{name}` has shape {list(tensor.shape)}; expected {axes} axes"
        )
    return tensor
