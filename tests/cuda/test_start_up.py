"""Choosing the device and its kernels, and running out of memory."""

import logging
import sys

import pytest
import torch

from pipit_model.decoder import Decoder
from pipit_model.kernels import selection
from pipit_model.kernels.reference import ReferenceKernels
from pipit_model.kernels.selection import DeviceError, choose_kernels
from pipit_server.engine import loading
from pipit_server.engine.limits import EngineOptions, PoolTooLargeError, resolve_limits
from tests.support.engines import open_engine
from tests.support.kernel_cases import CPU

CUDA = torch.device("cuda", 0)
GPT2_TOKEN_BYTES = 2 * 12 * 768 * 2


def test_cuda_without_a_gpu_is_a_clear_error(models, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(DeviceError, match=r"device cuda was asked for, but torch .* (GPU|CUDA)"):
        open_engine(models["gpt2"][0], device="cuda")


@pytest.mark.parametrize(("asked", "name"), [(False, "triton"), (True, "triton-fixed-order")])
def test_triton_is_chosen_and_promises_no_invariance(monkeypatch, asked, name):
    pytest.importorskip("triton")
    checked = []
    monkeypatch.setattr(selection, "compare_with_reference", checked.append)
    kernels = choose_kernels(CUDA, "float16", 1, deterministic=asked)
    assert (kernels.name, kernels.deterministic, checked) == (name, False, [kernels])


@pytest.mark.parametrize(
    ("asked", "given"), [("auto", "bfloat16"), ("int16", "bfloat16"), ("int8", "int8")]
)
def test_a_gpu_serves_int16_as_floats(monkeypatch, asked, given):
    pytest.importorskip("triton")
    monkeypatch.setattr(selection, "compare_with_reference", lambda kernels: None)
    assert choose_kernels(CUDA, asked, 1, half_dtype="bfloat16").weights.name == given


def test_a_wrong_kernel_means_a_loud_fallback(monkeypatch, caplog):
    class Blind(ReferenceKernels):
        def attention(self, queries, pages, batch, scale, window=None):
            return super().attention(queries, pages, batch, 0.0)

    monkeypatch.setattr(selection, "_cuda_candidates", lambda _, d, __: [lambda: Blind(CPU, d)])
    with caplog.at_level(logging.WARNING):
        assert type(choose_kernels(CUDA, "bfloat16", 1)) is ReferenceKernels
    assert "attention is off by" in caplog.text
    assert "FALLING BACK" in caplog.text


def test_missing_triton_means_a_loud_fallback(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "pipit_model.kernels.cuda.backend", None)
    with caplog.at_level(logging.WARNING):
        assert choose_kernels(CUDA, "float16", 1).name == "reference"
    assert "need Triton" in caplog.text
    assert "FALLING BACK" in caplog.text


def test_the_pool_follows_the_limits_and_the_free_memory():
    def pool_bytes(free, **options):
        limits = resolve_limits(EngineOptions(**options), "cuda", 1024, GPT2_TOKEN_BYTES, free)
        return limits.pages * 16 * GPT2_TOKEN_BYTES

    assert pool_bytes(80 << 30) == 256 * 1024 * GPT2_TOKEN_BYTES
    assert pool_bytes(80 << 30, max_running=2) == 2 * 1024 * GPT2_TOKEN_BYTES
    assert 0.99 < pool_bytes(4 << 30) / (2 << 30) <= 1
    with pytest.raises(PoolTooLargeError, match="needs 9,216 MiB, but cuda has 4,096 MiB free"):
        pool_bytes(4 << 30, kv_cache_tokens=256 * 1024)


@pytest.mark.parametrize(
    ("failing", "message"),
    [
        ("_matrix", "it had 900 MiB free, but the weights take 0 MiB in int16$"),
        ("new_cache", "it had 900 MiB free, .* the KV cache takes 24 MiB, .* --kv-cache-tokens"),
    ],
)
def test_running_out_of_memory_gives_the_numbers(models, monkeypatch, failing, message):
    def allocate(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(Decoder, failing, allocate)
    monkeypatch.setattr(loading, "_free_bytes", lambda device: 900 << 20)
    with pytest.raises(DeviceError, match=message):
        open_engine(models["gpt2"][0], kv_cache_tokens=65536)
