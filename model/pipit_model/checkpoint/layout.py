"""Where each weight of the decoder is stored. A model family's job is to fill this in."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING

from pipit_model.checkpoint.tensors import StoredTensor, TensorIndex
from pipit_model.spec import Activation

if TYPE_CHECKING:
    from torch import Tensor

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


@dataclass(frozen=True)
class Part:
    """A matrix or a norm's scale, and its bias. Several tensors are stacked by output."""

    weights: tuple[StoredTensor, ...]
    biases: tuple[StoredTensor, ...] = ()
    transposed: bool = False  # stored as [in, out]

    @property
    def tensors(self) -> tuple[StoredTensor, ...]:
        return self.weights + self.biases

    @property
    def parameters(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors)

    def read(self) -> "tuple[Tensor, Tensor | None]":
        """The weight, as [out, in] if it is a matrix, and the bias [out]."""
        import torch

        weights = [w.read().T if self.transposed else w.read() for w in self.weights]
        bias = torch.cat([bias.read() for bias in self.biases]) if self.biases else None
        return weights[0] if len(weights) == 1 else torch.cat(weights), bias


@dataclass(frozen=True)
class BlockLayout:
    attention_norm: Part
    qkv: Part
    attention_out: Part
    ffn_norm: Part
    ffn_up: Part
    ffn_down: Part
    ffn_gate: Part | None = None
    query_norm: Part | None = None
    key_norm: Part | None = None

    def parts(self) -> Iterator[tuple[str, Part]]:
        for field in fields(self):
            if (part := getattr(self, field.name)) is not None:
                yield field.name, part


@dataclass(frozen=True)
class DecoderLayout:
    tokens: Part
    positions: Part | None
    blocks: tuple[BlockLayout, ...]
    final_norm: Part
    head: Part | None  # None: the token table is the head

    def parts(self) -> Iterator[tuple[str, Part]]:
        yield "tokens", self.tokens
        if self.positions:
            yield "positions", self.positions
        for number, block in enumerate(self.blocks):
            yield from ((f"blocks.{number}.{name}", part) for name, part in block.parts())
        yield "final_norm", self.final_norm
        if self.head:
            yield "head", self.head


def find_tokens_and_head(
    index: TensorIndex, tokens_name: str, shape: tuple[int, int], *, tied: bool
) -> tuple[Part, Part | None]:
    """A tied matrix may be stored under either of its names, or under both."""
    head_name = "lm_head.weight"
    if tied and head_name not in index:
        return Part((index.require(tokens_name, *shape),)), None
    head = index.require(head_name, *shape)
    if tied and tokens_name not in index:
        return Part((head,)), None
    tokens = index.require(tokens_name, *shape)
    # Like transformers, believe two different matrices over a config that calls them tied.
    return Part((tokens,)), None if tied and tokens.holds_same_values(head) else Part((head,))
