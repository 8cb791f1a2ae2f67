"""Adapters' changes, on the same product as the weights, so that they too ignore the batch."""

import torch
from torch import Tensor
from torch.nn import functional

from pipit_model.kernels.batch import Adapters
from pipit_model.kernels.cuda.linear import linear
from pipit_model.kernels.cuda.matrix import Matrix, pack
from pipit_model.kernels.formats import WeightFormat
from pipit_model.kernels.interface import LowRank
from pipit_model.kernels.torch_arrays import as_tensor

_RANK_MULTIPLE = 16  # Triton would compile the product again for other sizes


def pack_factors(
    change: LowRank, floats: WeightFormat, device: torch.device
) -> tuple[Matrix, Matrix]:
    # Trained factors can be tiny or huge, so each rank's row gets unit length and its column the
    # rest. Then 16 bits hold them, and the narrow activations between them.
    down, up = map(as_tensor, change)
    lengths = down.norm(dim=1).clamp(min=torch.finfo().tiny)  # [rank]
    padding = -len(lengths) % _RANK_MULTIPLE
    down = functional.pad(down / lengths[:, None], (0, 0, 0, padding))
    up = functional.pad(up * lengths, (0, padding))
    return pack(down, None, floats, device), pack(up, None, floats, device)


def compute_change(x: Tensor, layer: Matrix, adapters: Adapters) -> Tensor:
    """[T, outputs] float32, with zeros for the rows whose adapters leave this matrix alone.

    Every row goes through each adapter, since picking rows would wait for the GPU.
    """
    change = x.new_zeros((len(x), len(layer.weight)), dtype=torch.float32)
    for adapter in adapters.present:
        if factors := layer.changes.get(adapter):
            product = linear(linear(x, factors[0]), factors[1])
            change = torch.where(adapters.by_row[:, None] == adapter, product, change)
    return change
