"""Matrices and norms as they are stored in a checkpoint, and how to find them by name."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, is_dataclass

import numpy as np

from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.checkpoint.tensors import NOT_FOR_TEXT, StoredTensor, TensorIndex
from pipit_model.kernels.arrays import HostArray
from pipit_model.kernels.definitions import Activation

# The names that transformers' configs use.
ACTIVATIONS: dict[str, Activation] = {
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu": "gelu",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
IN_A_BLOCK = re.compile(r"(^|\.)(h|layers?|trf_blocks)\.\d+\.")
_BUFFER = re.compile(r"\.((attn|attention)\.(masked_)?bias|att\.mask|rotary_emb\.inv_freq)$")


@dataclass(frozen=True)
class Part:
    """A matrix or a norm's scale, and its bias. Several tensors are stacked by output."""

    weights: tuple[StoredTensor, ...]
    biases: tuple[StoredTensor, ...] = ()
    transposed: bool = False  # stored as [in, out]
    rows: range | None = None  # which stored outputs it takes, if it shares a tensor
    interleaved_heads: int = 0  # if each head's query, key and value are stored together
    # If each head's query is stored before its gate, in the first tensor. All the gates move first.
    gated_heads: int = 0
    columns: range | None = None  # its inputs, if a table holds those of several parts
    member: int | None = None  # which matrix it is, if its tensor is a stack of experts' matrices

    @property
    def tensors(self) -> tuple[StoredTensor, ...]:
        return self.weights + self.biases

    @property
    def parameters(self) -> int:
        return math.prod(self.shape) + (self.shape[0] if self.biases else 0)

    @property
    def shape(self) -> tuple[int, ...]:
        """The weight's shape, with the outputs first."""
        shapes = [w.shape[::-1] if self.transposed else w.shape for w in self.weights]
        if self.member is not None:
            shapes = [shapes[0][1:]]
        inputs = (len(self.columns),) if self.columns else shapes[0][1:]
        return len(self.rows or range(sum(shape[0] for shape in shapes))), *inputs

    def read(self) -> tuple[HostArray, HostArray | None]:
        """The weight, as [out, in] if it is a matrix, and the bias [out]."""
        weights = [w.read().T if self.transposed else w.read() for w in self.weights]
        bias = _stacked([bias.read() for bias in self.biases]) if self.biases else None
        weight = _stacked(weights)
        if self.member is not None:
            weight = weight[self.member]
        if self.columns:
            weight = weight[:, self.columns.start : self.columns.stop]
        return self.arrange(weight), None if bias is None else self.arrange(bias)

    def arrange(self, stored: HostArray) -> HostArray:
        """Picks and orders this part's outputs, which are the first axis of `stored`."""
        if self.interleaved_heads:
            by_head = stored.reshape(self.interleaved_heads, 3, -1, *stored.shape[1:])
            stored = by_head.swapaxes(0, 1).reshape(stored.shape)
        if self.gated_heads:
            pairs, others = np.split(stored, [self.weights[0].shape[0]])
            by_head = pairs.reshape(self.gated_heads, 2, -1, *stored.shape[1:])
            stored = np.concatenate([by_head[:, ::-1].swapaxes(0, 1).reshape(pairs.shape), others])
        return stored[self.rows.start : self.rows.stop] if self.rows else stored


def _stacked(arrays: list[HostArray]) -> HostArray:
    if len(arrays) == 1:
        return arrays[0]
    is_mixed = len({array.dtype for array in arrays}) > 1
    return np.concatenate(arrays, dtype=np.float32 if is_mixed else None)


@dataclass(frozen=True)
class PartFinder:
    index: TensorIndex
    prefix: str = ""

    @classmethod
    def of_body(cls, index: TensorIndex, prefix: str) -> "PartFinder":
        """A model with a head keeps its body under `prefix`, and one without does not."""
        return cls(index, prefix if any(name.startswith(prefix) for name in index.tensors) else "")

    def matrix(self, names: str | list[str], *shape: int, bias: bool = True) -> Part:
        """Several names are stacked by output, and each has this shape."""
        full = [self.prefix + name for name in ([names] if isinstance(names, str) else names)]
        weights = tuple(self.index.require(f"{name}.weight", *shape) for name in full)
        biases = (self.index.require(f"{name}.bias", shape[0]) for name in full)
        return Part(weights, tuple(biases) if bias else ())

    def norm(self, name: str, width: int, *, bias: bool = True) -> Part:
        if (old := f"{self.prefix}{name}.gamma") not in self.index:
            return self.matrix(name, width, bias=bias)
        shift = self.index.require(f"{self.prefix}{name}.beta", width)
        return Part((self.index.require(old, width),), (shift,))


Parts = Iterator[tuple[str, Part]]


def named_parts(layout: object, scope: str = "") -> Parts:
    """Every part in a layout's fields, however deep."""
    if isinstance(layout, Part):
        yield scope.rstrip("."), layout
    elif isinstance(layout, tuple):
        for number, member in enumerate(layout):
            yield from named_parts(member, f"{scope}{number}.")
    elif is_dataclass(layout):
        for field in fields(layout):
            yield from named_parts(getattr(layout, field.name), f"{scope}{field.name}.")


def refuse_unused(
    index: TensorIndex, parts: Parts, *others: str, spare: Iterable[StoredTensor] = ()
) -> None:
    """A block weight that we would skip means that we would compute some other model."""
    used = {tensor for _, part in parts for tensor in part.tensors}.union(spare)
    for name, tensor in index.tensors.items():
        matters = (name in others or IN_A_BLOCK.search(name)) and not _BUFFER.search(name)
        if matters and tensor not in used and not NOT_FOR_TEXT.match(name):
            raise CheckpointError(
                f"{tensor.path} holds `{name}`, which the model in config.json has no place for"
            )
