"""The C kernels on torch's tensors, so that they can share cases and runners with a GPU's."""

import copy
from dataclasses import fields, is_dataclass, replace

import numpy as np
from torch import Tensor

from pipit_model.kernels.cpu.backend import CpuKernels, variants
from pipit_model.kernels.cpu.packing import PackedMatrix
from pipit_model.kernels.definitions import CPU
from pipit_model.kernels.interface import LowRank
from pipit_model.kernels.sampling_state import SamplingState
from pipit_model.kernels.torch_arrays import TorchArrays, as_tensor, torch_dtype


class CpuOnTorch(TorchArrays):
    """A kernel gets each tensor as a numpy array on the same memory."""

    def __init__(self, weights, threads, variant=None):
        super().__init__(CPU)
        self._kernels = CpuKernels(weights, threads, variant or variants()[0])
        self.dtype = torch_dtype(weights.dtype)

    def __getattr__(self, name):
        found = getattr(self._kernels, name)
        return self._on_tensors(found) if callable(found) else found

    def convolution(self, *arguments):
        return self._on_tensors(self._on_tensors(self._kernels.convolution)(*arguments))

    def _on_tensors(self, kernel):
        def call(*arguments, **keywords):
            arguments, keywords = _converted([list(arguments), keywords], Tensor, self.to_host)
            return _converted(kernel(*arguments, **keywords), np.ndarray, as_tensor)

        return call


def _converted(value, kind, convert):
    def inner(part):
        return _converted(part, kind, convert)

    if isinstance(value, kind):
        return convert(value)
    if isinstance(value, list):
        return list(map(inner, value))
    if isinstance(value, dict):
        return {name: inner(part) for name, part in value.items()}
    if isinstance(value, LowRank):
        return LowRank._make(map(inner, value))
    if isinstance(value, SamplingState):
        vars(state := copy.copy(value)).update(inner(vars(value)))
        return state
    if is_dataclass(value) and not isinstance(value, PackedMatrix):
        return replace(value, **{f.name: inner(getattr(value, f.name)) for f in fields(value)})
    return value
