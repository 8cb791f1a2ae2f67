"""An adapter that is kept apart from its base model, so that several can share one."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from pipit_model.checkpoint.lora import MergedTensor
from pipit_model.checkpoint.parts import IN_A_BLOCK, Part
from pipit_model.checkpoint.tensors import TensorIndex
from pipit_model.kernels.interface import LowRank

_IN_A_MIXTURE = re.compile(r"\.(experts|block_sparse_moe|mlp\.gate)\.")  # an expert or a router


@dataclass(frozen=True)
class LowRankPairs:
    by_name: Mapping[str, MergedTensor]  # by the name of the base model's tensor

    @classmethod
    def between(cls, base: TensorIndex, adapted: TensorIndex) -> "LowRankPairs | None":
        """None if the adapter changes more than blocks' ordinary matrices, and must be merged."""
        pairs = {}
        for name, tensor in adapted.tensors.items():
            if tensor is (original := base.tensors.get(name)):
                continue
            if not isinstance(tensor, MergedTensor) or tensor.base is not original:
                return None
            if not IN_A_BLOCK.search(name) or _IN_A_MIXTURE.search(name):
                return None
            pairs[tensor.name] = tensor
        return cls(pairs) if pairs else None

    @property
    def parameters(self) -> int:
        factors = (factor for pair in self.by_name.values() for factor in (pair.down, pair.up))
        return sum(math.prod(factor.shape) for factor in factors)

    def summary(self) -> str:
        count = self.parameters
        return f"an adapter of {count:,} parameters, which shares these weights of its base:"

    def change_to(self, part: Part) -> LowRank | None:
        pairs = [self.by_name.get(weight.name) for weight in part.weights]
        if not any(pairs):
            return None
        down = np.concatenate([pair.down.read() for pair in pairs if pair], dtype=np.float32)
        ups, first = [], 0
        for weight, pair in zip(part.weights, pairs, strict=True):
            ups.append(up := np.zeros((weight.shape[part.transposed], len(down)), np.float32))
            if pair:  # each tensor's outputs take only its own ranks
                end = first + pair.down.shape[0]
                up[:, first:end] = pair.up.read().astype(np.float32) * pair.scale
                first = end
        return LowRank(down, part.arrange(np.concatenate(ups)))
