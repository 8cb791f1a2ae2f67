"""The gated delta rule on each backend, against the token-by-token reference."""

from dataclasses import replace

import pytest
import torch

from pipit_model.kernels.cpu.backend import variants
from pipit_model.kernels.definitions import DeltaNet
from pipit_model.kernels.formats import FLOAT32
from pipit_model.kernels.reference import TorchKernels
from tests.support import delta_cases
from tests.support.cpu_on_torch import CpuOnTorch
from tests.support.kernel_cases import CPU, ints, noise, ragged_batch

SIZES = [DeltaNet(2, 4, 12, 20, 4), DeltaNet(1, 1, 128, 128, 4), DeltaNet(3, 3, 7, 65, 1)]


@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_every_backend_agrees_and_the_c_variants_to_the_bit(sizes):
    backends = [CpuOnTorch(FLOAT32, 1 + n, variant) for n, variant in enumerate(variants())]
    for kernels in (TorchKernels(CPU, FLOAT32), backends[0]):
        delta_cases.check_delta_rule(kernels, 2e-4, sizes)
    first, *others = (torch.cat(delta_cases.two_steps(kernels, sizes)) for kernels in backends)
    assert all(torch.equal(first, other) for other in others)


def test_a_saved_or_replayed_state_gives_the_bits_of_one_pass():
    kernels, sizes = CpuOnTorch(FLOAT32, 2, variants()[0]), SIZES[0]
    batch, rule = ragged_batch([(0, 90)])[0], delta_cases.random_rule(sizes, CPU)
    x = noise(90, sizes.values + sizes.inputs)
    whole = kernels.delta_rule(x, kernels.new_slots(0, sizes), batch, rule)
    expected = [whole[:80], whole[16:21], whole[78:79], whole[21:22]]
    assert torch.equal(torch.cat(delta_cases.two_steps(kernels, sizes)), torch.cat(expected))


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ([2, 0], "no slot number 2"),
        ([0, 0, -2, 0], "no slot number -2"),
        ([0, 9], "9 tokens cannot be replayed"),
        ([-1, 1], "1 tokens cannot be replayed"),
        ([0, 0, 0, 4], "saves must be in order, and among the tokens"),
        ([0, 0, 0, 2, 1, 1], "saves must be in order"),
    ],
)
def test_a_wrong_plan_is_named(plan, message):
    kernels, sizes = CpuOnTorch(FLOAT32, 1, variants()[0]), SIZES[0]
    batch = replace(ragged_batch([(0, 3)])[0], recurrence=ints([delta_cases.padded(plan)]))
    x, rule = noise(3, sizes.values + sizes.inputs), delta_cases.random_rule(sizes, CPU)
    with pytest.raises(ValueError, match=message):
        kernels.delta_rule(x, kernels.new_slots(2, sizes), batch, rule)
