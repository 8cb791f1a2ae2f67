"""What is particular to four bits. test_integer_formats.py holds C to their definition."""

import pytest
import torch

from benchmarks.divergence import divergences
from pipit_model.kernels.batch import Adapters
from pipit_model.kernels.cpu.backend import variants
from pipit_model.kernels.devices import DeviceError
from pipit_model.kernels.formats import INT4, INT8, Role
from pipit_model.kernels.interface import LowRank
from pipit_model.kernels.selection import choose_kernels
from pipit_server.bench.passages import PASSAGES
from tests.model.decoders.test_decoder import PROSE
from tests.support.cpu_on_torch import CpuOnTorch
from tests.support.kernel_cases import CPU, ints, noise
from tests.support.plain_reference import PlainReference, rounded


@pytest.fixture(params=variants())
def kernels(request):
    return CpuOnTorch(INT4, 3, request.param)


def relative_error(got, wanted):
    return float((got - wanted).square().sum() / wanted.square().sum())


@pytest.mark.parametrize("power", [1, 3])
def test_weights_lose_what_the_best_levels_lose_on_normal_noise(power):
    weight = noise(400, 1024) ** power  # cubes have heavy tails
    held = rounded(INT4, weight)
    assert 0.008 < relative_error(held, weight) < 0.0097  # Lloyd and Max give 0.0095
    assert (held * weight).sum() / weight.square().sum() == pytest.approx(1, abs=0.001)


@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5, 6, 7, 40])
@pytest.mark.parametrize("inputs", [32, 200, 576, 1024])
def test_activations_lose_far_less_than_the_weights(kernels, rows, inputs):
    weight = noise(130, inputs)
    for x in (noise(rows, inputs), noise(rows, inputs) ** 5, torch.ones(rows, inputs)):
        product = kernels.linear(x, kernels.pack(weight, None))
        assert relative_error(product, x @ rounded(INT4, weight).T) < 0.0008


def test_an_input_that_is_known_to_be_large_gets_finer_weights(kernels):
    weight, sizes = noise(300, 512), torch.ones(512)
    sizes[7] = 400
    role = Role(input_sizes=sizes.numpy)
    held = kernels.embed(kernels.pack(weight, None, role), ints(range(300)))
    assert torch.equal(held, rounded(INT4, weight, role))
    assert relative_error(held[:, 7], weight[:, 7]) < 1e-4


@pytest.mark.parametrize(("sensitive", "cut"), [(8, 192), (72, 128), (100, 64), (150, 0)])
def test_sensitive_outputs_have_eight_bits_and_every_epilogue(kernels, sensitive, cut):
    weight, x, role = noise(200, 300) / 17, noise(9, 300), Role(sensitive)
    assert torch.equal(rounded(INT4, weight, role)[cut:], rounded(INT8, weight[cut:]))

    def compute(backend):
        layer = backend.pack(weight, noise(200), role)
        backend.adapt(layer, 1, LowRank(noise(4, 300) / 17, noise(200, 4)))
        adapters = Adapters(ints([0, 1, 1] * 3), (1,))
        extras = {"gate": layer, "residual": noise(9, 200), "adapters": adapters}
        return backend.linear(x, layer, activation="silu", **extras)

    product, expected = compute(kernels), compute(PlainReference(CPU, INT4))
    assert relative_error(product, expected) < 1e-3
    assert relative_error(product[:, cut:], expected[:, cut:]) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(("model", "limit"), [("gpt2", 0.084), ("smollm", 0.18)])
def test_it_diverges_less_than_blocks_of_32_with_offsets(request, model, limit):
    folder = request.getfixturevalue(f"{model}_folder")
    assert 0.005 < divergences(folder, [PROSE, PASSAGES[0]], ["int4"])["int4"] < limit


def test_a_gpu_refuses_it_by_name():
    with pytest.raises(DeviceError, match="int4 runs only on the CPU"):
        choose_kernels(torch.device("cuda"), "int4", 1)
