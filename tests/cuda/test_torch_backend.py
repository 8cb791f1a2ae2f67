"""The fallback on torch's own operations, which are the same calls on the CPU as on a GPU."""

from typing import get_args

import numpy as np
import pytest
import torch
from torch.nn import functional

from benchmarks.gpu_check import kind_checks
from pipit_model.encoders.head import OutputHead
from pipit_model.encoders.layout import HeadLayout, Normalize, PoolingMode
from pipit_model.kernels import torch_attention as attention
from pipit_model.kernels.formats import BFLOAT16, FLOAT16, FLOAT32
from pipit_model.kernels.reference import TorchKernels
from pipit_model.kernels.reference_check import compare_with_reference
from pipit_model.kernels.selection import choose_kernels
from pipit_model.kernels.self_check import Sizes
from pipit_server.engine import loading
from pipit_server.engine.batch import loading as batch_loading
from tests.cuda.host_arrays import NoHostArrays
from tests.support import kernel_cases as cases
from tests.support import sampling_cases
from tests.support.families import CASES, PLAIN, save_family
from tests.support.references import assert_matches_transformers

EXACT = TorchKernels(cases.CPU, FLOAT32)
SPANS = [(0, 150), *((end - 1, end) for end in (1, 15, 16, 17, 129, 300, 700)), (125, 131)]


@pytest.fixture(autouse=True)
def no_host_arrays():
    with NoHostArrays():
        yield


def test_here_an_array_from_the_host_is_refused_as_on_a_gpu():
    x, rows = torch.ones(3), np.arange(3)
    for mistake in (lambda: x[rows], lambda: x * rows, lambda: np.concatenate([x, x])):
        with pytest.raises(AssertionError, match=" read a"):
            mistake()


def test_every_pooling_agrees_with_that_of_the_c_kernels():
    layout, states = HeadLayout(get_args(PoolingMode), (Normalize(),)), cases.noise(30, 8).numpy()
    firsts, ends, starts = np.array([[0, 3, 12], [1, 10, 30], [0, 1, 10]], np.int32)
    on_torch, in_c = (
        OutputHead(layout, kernels)(kernels.from_host(states), firsts, ends, starts)
        for kernels in (EXACT, choose_kernels(cases.CPU, "float32", 1))
    )
    np.testing.assert_allclose(on_torch, in_c, rtol=1e-6)


@pytest.mark.parametrize("weights", [FLOAT32, FLOAT16, BFLOAT16], ids=lambda own: own.name)
def test_it_holds_weights_in_their_format_and_passes_the_self_check(weights):
    kernels = TorchKernels(cases.CPU, weights)
    assert kernels.pack(cases.noise(3, 4), None).weight.dtype == getattr(torch, weights.name)
    compare_with_reference(kernels)
    compare_with_reference(kernels, Sizes(96, 6, 3, 40, 200, 1000, 300))


@pytest.mark.parametrize("window", [None, 5, 140])
def test_attention_builds_only_so_much_at_once(monkeypatch, window):
    fused, built = functional.scaled_dot_product_attention, []

    def watched(queries, keys, *rest, **options):
        built.append((queries[..., 0].numel() * keys.shape[2], keys.numel() * (len(keys) > 1)))
        return fused(queries, keys, *rest, **options)

    monkeypatch.setattr(functional, "scaled_dot_product_attention", watched)
    monkeypatch.setattr(attention, "MOST_SCORES", 10_000)
    monkeypatch.setattr(attention, "MOST_GATHERED", 8_000)
    cases.check_attention(EXACT, 2e-5, SPANS, 6, 2, 24, window)
    scores, gathered = map(max, zip(*built, strict=True))
    assert scores <= 10_000
    assert 0 < gathered <= 8_000


def test_self_attention():
    cases.check_self_attention(EXACT, 2e-5)


def test_decoding_sequences_share_a_call():
    batch, _ = cases.ragged_batch([(end - 1, end) for end in range(1, 257)])
    assert len(attention.plan(batch, None, 8 * 16 * 64)) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("vocab", "rows", "masked", "ties"),
    [
        (2, 6, False, False),
        (17, 40, True, True),
        (300, 150, False, True),
        (50257, 100, True, False),
    ],
)
def test_sampling(vocab, rows, masked, ties):
    sampling_cases.check_sampling(EXACT, vocab, rows, vocab // 16, masked, ties)


def test_bad_rows_and_several_draws():
    sampling_cases.check_bad_rows_fail_alone(EXACT)
    sampling_cases.check_several_draws_of_one_sequence(EXACT)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES | PLAIN)
def test_every_family(tmp_path, monkeypatch, case):
    monkeypatch.setattr(loading, "choose_kernels", lambda *_: EXACT)
    assert_matches_transformers(tmp_path, save_family(tmp_path, case))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("mlp", "cnn", "resnet", "vit", "bert embedding", "modernbert classifier"),
        *("llama reranker", "gemma3_text embedding", "bert entities"),
    ],
)
def test_every_other_kind_in_16_bits(tmp_path, monkeypatch, name):
    for chooser in ("choose_classifier_kernels", "kernels_for"):
        monkeypatch.setattr(batch_loading, chooser, lambda *_: TorchKernels(cases.CPU, FLOAT16))
    assert kind_checks.check_one_pass(name, "float16", "cpu", tmp_path).startswith("within")


def test_an_adapter(tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "choose_kernels", lambda *_: TorchKernels(cases.CPU, FLOAT16))
    assert kind_checks.check_adapter("cpu", tmp_path).startswith("within")
