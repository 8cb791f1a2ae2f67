"""The mixture of experts on the C kernels, in every weight format."""

from dataclasses import replace

import pytest
import torch

from pipit_model.kernels.cpu.backend import variants
from pipit_model.kernels.formats import FORMATS
from pipit_model.kernels.reference import shares_of
from tests.support.cpu_on_torch import CpuOnTorch
from tests.support.expert_cases import check_experts, random_mixture
from tests.support.kernel_cases import noise

TOLERANCE = {"int16": 5e-3, "int8": 1e-2, "int4": 1e-2}


def backend(dtype="float32", threads=2):
    return CpuOnTorch(FORMATS[dtype], threads, variants()[0])


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("sizes", [(250, 37, 21, 3, 2), (9, 300, 70, 19, 4, False)], ids=str)
def test_it_agrees_with_the_reference(dtype, sizes):
    check_experts(backend(dtype), TOLERANCE.get(dtype, 1e-4), *sizes)


@pytest.mark.parametrize("dtype", FORMATS)
def test_a_row_has_the_same_bits_in_any_batch_on_any_variant(dtype):
    x, kernels = noise(210, 75), backend(dtype)
    mixture = random_mixture(kernels, 75, 40, 5, 3)
    whole = kernels.mix_experts(x, mixture)
    for threads, variant in enumerate(variants(), 3):  # more threads than one row has experts
        other = CpuOnTorch(FORMATS[dtype], threads, variant)
        pieces = [other.mix_experts(rows, mixture) for rows in x.split([1, 0, 7, 201, 1])]
        assert torch.equal(torch.cat(pieces), whole)


def test_one_row_reads_only_its_own_experts():
    x, kernels = noise(1, 75), backend()
    mixture = random_mixture(kernels, 75, 40, 9, 2)
    unusable = (replace(mixture.matrices[0][0], weights=None),) * 2
    pairs = zip(mixture.matrices, shares_of(x, mixture)[0], strict=True)
    sparse = replace(mixture, matrices=tuple(pair if share else unusable for pair, share in pairs))
    assert torch.equal(kernels.mix_experts(x, sparse), kernels.mix_experts(x, mixture))
    with pytest.raises(ValueError, match="a matrix must be a tuple"):
        kernels.mix_experts(noise(30, 75), sparse)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_shows_it_and_spoils_no_other(value):
    x, kernels = noise(4, 75), backend("int8")
    mixture = random_mixture(kernels, 75, 40, 9, 2)
    expected, x[0, 3] = kernels.mix_experts(x[1:], mixture), value
    result = kernels.mix_experts(x, mixture)
    assert result[0].isnan().all()
    assert torch.equal(result[1:], expected)


def test_wrong_sizes_are_named():
    kernels = backend()
    mixture = random_mixture(kernels, 75, 40, 3, 3)
    with pytest.raises(ValueError, match="chooses from 1 to all"):
        kernels.mix_experts(noise(1, 75), replace(mixture, spec=replace(mixture.spec, chosen=4)))
    swapped = tuple(pair[::-1] for pair in mixture.matrices)
    with pytest.raises(ValueError, match="do not suit each other"):
        kernels.mix_experts(noise(1, 75), replace(mixture, matrices=swapped))
