"""How a convolution's or a pooling's window moves over a picture."""

from typing import Literal, NamedTuple

from pipit_model.kernels.definitions import Activation

Reduction = Literal["max", "mean"]
# `step` is 1 above zero, and `step_inclusive` at zero too.
Function = Literal[
    Activation,
    "relu6",
    "leaky_relu",
    "hardsigmoid",
    "hardswish",
    "step",
    "step_inclusive",
]


class Axis(NamedTuple):
    kernel: int
    stride: int = 1
    dilation: int = 1
    before: int = 0  # pixels of padding
    after: int = 0


class Window(NamedTuple):
    down: Axis
    across: Axis
    rounds_up: bool = False  # keep a last window that hangs over the edge

    def places(self, height: int, width: int) -> tuple[int, int]:
        return self._count(self.down, height), self._count(self.across, width)

    def _count(self, axis: Axis, size: int) -> int:
        room = size + axis.before + axis.after - axis.dilation * (axis.kernel - 1) - 1
        if not self.rounds_up:
            return room // axis.stride + 1
        steps = -(-room // axis.stride)
        return steps if steps * axis.stride >= size + axis.before else steps + 1
