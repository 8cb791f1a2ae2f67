"""An adapter that is kept apart from its base model, so that several can share one."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from safetensors import safe_open

from pipit_model.checkpoint.lora import MergedTensor
from pipit_model.checkpoint.parts import IN_A_BLOCK, Part
from pipit_model.checkpoint.tensors import TensorIndex
from pipit_model.kernels.low_rank import LowRank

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

    def summary(self) -> str:
        factors = (factor for pair in self.by_name.values() for factor in (pair.down, pair.up))
        count = sum(math.prod(factor.shape) for factor in factors)
        return f"an adapter of {count:,} parameters, which shares these weights of its base:"

    def read(self, parts: list[Part]) -> Iterator[LowRank | None]:
        """The change to each part. Opening the file for each tensor would take most of the time."""
        import torch

        with safe_open(next(iter(self.by_name.values())).down.path, "pt") as file:
            for part in parts:
                downs, ups = [], []
                for weight in part.weights:
                    if pair := self.by_name.get(weight.name):
                        downs.append(file.get_tensor(pair.down.name).float())
                        ups.append(file.get_tensor(pair.up.name).float() * pair.scale)
                    else:
                        ups.append(torch.empty(weight.shape[part.transposed], 0))
                up = part.arrange(torch.block_diag(*ups))
                yield LowRank(torch.cat(downs), up) if downs else None
