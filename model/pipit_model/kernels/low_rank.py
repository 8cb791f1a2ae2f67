"""What an adapter adds to one matrix."""

from typing import NamedTuple

from pipit_model.kernels.arrays import HostArray


class LowRank(NamedTuple):
    """It adds up @ down. Both are float32, on the host."""

    down: HostArray  # [rank, inputs]
    up: HostArray  # [outputs, rank]; block-diagonal if the matrix stacks several adapted tensors
