"""What any backend's mixture of experts must do."""

from pipit_model.kernels.definitions import Experts
from pipit_model.kernels.interface import Mixture
from tests.support.kernel_cases import assert_agrees, noise


def random_mixture(backend, width, wide, count, chosen, renormalises=True):
    def matrix(outputs, inputs, seed):
        return backend.pack(noise(outputs, inputs, seed=seed) / inputs**0.5, None)

    pairs = tuple((matrix(2 * wide, width, n), matrix(width, wide, -n)) for n in range(count))
    router = (noise(count, width) / width**0.5).to(backend.device)
    return Mixture(Experts("silu", count, chosen, renormalises), router, pairs)


def check_experts(kernels, tolerance, rows, width, *sizes):
    def compute(backend):
        x, residual = noise(2, rows, width).to(backend.device)
        mixture = random_mixture(backend, width, *sizes)
        return backend.mix_experts(x, mixture, residual), backend.mix_experts(x[:1], mixture)

    assert_agrees(kernels, compute, tolerance)
