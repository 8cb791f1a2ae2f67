"""The C kernels for pictures against torch, and their bits in any batch and on any threads."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.nn import functional

from pipit_model.kernels.cpu.backend import variants
from pipit_model.kernels.formats import FORMATS
from pipit_model.kernels.picture_windows import Axis, Function, Window
from tests.support.cpu_on_torch import CpuOnTorch
from tests.support.plain_reference import PlainReference

REFERENCE = PlainReference(torch.device("cpu"), FORMATS["float32"])
TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "int16": 1e-2, "int8": 1e-1}
SMALL = st.integers(1, 3)
AXES = st.builds(Axis, st.integers(1, 4), SMALL, SMALL, st.integers(0, 3), st.integers(0, 3))


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def check(run, *batched, dtype="float32"):
    """`run` takes a backend and those tensors, or the same items of each."""
    first, *others = (CpuOnTorch(FORMATS[dtype], 2, name) for name in variants())
    result = run(first, *batched)
    tolerance = TOLERANCES[dtype]
    torch.testing.assert_close(result, run(REFERENCE, *batched), atol=tolerance, rtol=tolerance)
    for kernels in (*others, CpuOnTorch(FORMATS[dtype], 1, variants()[0])):
        assert run(kernels, *(own[-1:] for own in batched)).equal(result[-1:])


def check_convolution(window, inputs, outputs, groups, size, dtype, activation):
    weight = noise(outputs * groups, inputs, window.down.kernel, window.across.kernel)
    weight, bias = weight / weight[0].numel() ** 0.5, noise(outputs * groups)
    x = noise(3, *size, inputs * groups)

    def run(kernels, x, residual):
        convolve = kernels.convolution(weight, bias, window, (inputs * groups, *size))
        return convolve(x, activation, residual, activation is None)

    check(run, x, noise(3, *window.places(*size), outputs * groups), dtype=dtype)


@settings(max_examples=60)
@given(
    st.builds(Window, AXES, AXES, st.just(False)),
    st.sampled_from([(3, 5, 1), (40, 70, 1), (1, 1, 70), (1, 2, 3), (2, 16, 9), (5, 64, 2)]),
    st.tuples(st.integers(1, 12), st.integers(1, 12)),
    st.sampled_from(list(TOLERANCES)),
    st.sampled_from([None, "silu"]),
)
def test_any_convolution(window, widths, size, dtype, activation):
    assume(min(window.places(*size)) > 0)
    check_convolution(window, *widths, size, dtype, activation)


@pytest.mark.parametrize("dtype", ["float32", "int16"])
@pytest.mark.parametrize("widths", [(16, 80, 1), (8, 8, 10)])
@pytest.mark.parametrize(("size", "padding"), [((7, 9), 1), ((23, 26), 0), ((21, 22), 2)])
def test_winograds_convolutions(size, padding, widths, dtype):
    window = Window(Axis(3, 1, 1, padding, padding), Axis(3, 1, 1, padding, 1))
    check_convolution(window, *widths, size, dtype, None)


@pytest.mark.parametrize("kernel", [(1, 1, 0), (2, 2, 0), (3, 2, 1), (4, 3, 2)])
@pytest.mark.parametrize("rounds_up", [False, True])
@pytest.mark.parametrize("how", [("max", True), ("mean", True), ("mean", False)])
def test_pooling(kernel, rounds_up, how):
    size, stride, padding = kernel
    window = Window(Axis(size, stride, 1, padding, padding), Axis(2, 3), rounds_up)
    check(lambda kernels, x: kernels.pool(x, window, *how), noise(2, 8, 7, 67))


@pytest.mark.parametrize("function", [None, *Function.__args__])
def test_values_are_combined(function):
    def run(kernels, x, factor):
        return kernels.combine(x, factor, noise(1, 1, 21), function, 0.1)

    check(run, noise(3, 400, 21) * 4, noise(3, 1, 21))


def test_nan_is_not_hidden():
    kernels, x = CpuOnTorch(FORMATS["float32"], 1, variants()[0]), noise(1, 2, 2, 3)
    x[0, 0, 1, 1] = torch.nan
    expected = functional.relu6(x.amax((1, 2)))
    pooled = kernels.pool(x, Window(Axis(2), Axis(2)), "max", True)
    torch.testing.assert_close(
        kernels.combine(pooled[0], function="relu6")[0], expected, equal_nan=True
    )


def test_shapes_that_do_not_fit_are_refused():
    kernels, window = CpuOnTorch(FORMATS["float32"], 1, variants()[0]), Window(Axis(1), Axis(1))
    convolve = kernels.convolution(noise(4, 3, 1, 1), noise(4), window, (3, 2, 2))
    with pytest.raises(ValueError, match="x lacks these channels"):
        convolve(noise(1, 2, 2, 2))
    with pytest.raises(ValueError, match="residual must have size 2"):
        convolve(noise(1, 2, 2, 3), None, noise(1, 1, 2, 4))
    with pytest.raises(ValueError, match="the sizes of x, or 1"):
        kernels.combine(noise(3, 4, 5), noise(2, 4, 5))
