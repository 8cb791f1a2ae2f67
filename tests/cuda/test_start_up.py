"""Choosing the device and its kernels, and running out of memory."""

import logging
import re
import sys
from pkgutil import resolve_name
from types import SimpleNamespace

import pytest
import torch

from pipit_model.bundled import digits_folder
from pipit_model.classifiers.checkpoint import ClassifierCheckpoint
from pipit_model.decoders.checkpoint import DecoderCheckpoint
from pipit_model.encoders.checkpoint import EncoderCheckpoint
from pipit_model.encoders.networks import kernels_for
from pipit_model.kernels import devices, nvidia_driver, torch_selection
from pipit_model.kernels.devices import DeviceError
from pipit_model.kernels.formats import FLOAT16, FLOAT32, ValueRanges
from pipit_model.kernels.reference import ReferenceKernels, TorchKernels
from pipit_model.kernels.reference_check import compare_with_reference
from pipit_model.kernels.sampling import SamplingParams
from pipit_model.kernels.selection import choose_kernels
from pipit_server.engine import loading
from pipit_server.engine.batch import loading as batch_loading
from pipit_server.engine.batch.messages import BatchRecipe
from pipit_server.engine.decoder.messages import Request
from pipit_server.engine.limits import EngineOptions, PoolTooLargeError, StateSizes, resolve_limits
from tests.cuda import interpreter
from tests.support.engines import open_engine, run
from tests.support.kernel_cases import CPU
from tests.support.references import assert_matches_transformers
from tests.support.tiny_encoders import save_tiny_encoder
from tests.support.tiny_models import reference_logprobs, tiny_model

CUDA = torch.device("cuda", 0)
GPT2_TOKEN_BYTES = 2 * 12 * 768 * 2


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    """An H100 that holds its tensors on the host."""
    card = SimpleNamespace(capability=(9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: card.capability)
    monkeypatch.setattr(
        torch_selection, "TorchKernels", lambda _, weights: TorchKernels(CPU, weights)
    )
    monkeypatch.setattr(nvidia_driver, "may_have_gpu", lambda: True)
    return card


@pytest.mark.parametrize(
    ("build", "driver", "advice"),
    [
        (None, 12080, "built without CUDA: install a build of torch for CUDA 12.8 or earlier"),
        ("13.0", 12040, "needs a driver for CUDA 13.0: update the driver, or install .* 12.4 or"),
        ("12.6", 12080, "cannot open it"),
    ],
)
def test_an_unusable_gpu_is_explained(monkeypatch, caplog, build, driver, advice):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", build)
    monkeypatch.setattr(nvidia_driver, "version_and_count", lambda: (driver, 1))
    assert devices.choose_device("cpu") == devices.CPU
    assert not caplog.text
    assert devices.choose_device("auto") == devices.choose_device("auto") == devices.CPU
    assert len(re.findall(f"RUNNING ON THE CPU.*{advice}", caplog.text)) == 1
    with pytest.raises(DeviceError, match=advice):
        devices.choose_device("cuda")


def test_a_gpu_that_torch_has_no_kernels_for_is_left(monkeypatch, caplog, gpu):
    def fail(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available")

    gpu.capability = 7, 0
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90"])
    monkeypatch.setattr(torch, "ones", fail)
    assert devices.choose_device("auto") == devices.CPU
    assert "no kernels for sm_70: install its build for an older CUDA" in caplog.text


def test_an_older_gpu_gets_torchs_operations(caplog, gpu):
    gpu.capability = 7, 5
    assert choose_kernels(CUDA, "auto", 1).name == "torch"
    assert "this GPU has 7.5" in caplog.text


@pytest.fixture
def without_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "pipit_model.kernels.cuda.backend", None)
    for module in (loading, batch_loading):
        monkeypatch.setattr(module, "choose_device", lambda _: CUDA)


@pytest.mark.parametrize(
    ("family", "saved", "on_new", "on_old"),
    [
        ("gpt2", torch.float32, "float16", "float16"),
        ("gpt2", torch.bfloat16, "bfloat16", "float16"),
        ("llama", torch.float16, "float16", "float16"),
        ("llama", torch.float32, "bfloat16", "float32"),
        ("llama", torch.bfloat16, "bfloat16", "float32"),
        ("granite", torch.float16, "bfloat16", "float32"),
    ],
)
def test_only_a_decoder_that_fits_gets_float16(
    tmp_path, gpu, without_triton, family, saved, on_new, on_old
):
    tiny_model(family).to(saved).save_pretrained(tmp_path)
    checkpoint = DecoderCheckpoint.open(tmp_path)

    def chosen(dtype):
        return loading._choose_kernels(checkpoint, EngineOptions("cuda", dtype)).weights.name

    assert chosen("auto") == chosen("int16") == on_new
    gpu.capability = 7, 5
    assert chosen("auto") == chosen("int16") == chosen("int8") == on_old
    assert chosen("float16") == "float16"


@pytest.mark.parametrize("capability", [(7, 5), (9, 0)])
@pytest.mark.parametrize("dtype", ["auto", "int8"])
def test_a_fine_tune_with_large_activations_is_right(
    tmp_path, gpu, without_triton, capability, dtype
):
    gpu.capability, model = capability, tiny_model("llama")
    model.model.layers[0].post_attention_layernorm.weight.data *= 1000
    model.save_pretrained(tmp_path)
    engine = open_engine(tmp_path, dtype=dtype)
    output = run(engine, Request(0, [5, 6, 7], 1, SamplingParams(temperature=0, logprobs=0)))[0]
    expected = float(reference_logprobs(model, [5, 6, 7])[-1].max())
    assert output.logprobs[0].chosen == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize(
    ("family", "on_new", "on_old"),
    [("bert", "float16", "float16"), ("modernbert", "bfloat16", "float32")],
)
def test_only_an_encoder_that_fits_gets_float16(
    tmp_path, gpu, without_triton, family, on_new, on_old
):
    save_tiny_encoder(tmp_path, family)
    checkpoint = EncoderCheckpoint.open(tmp_path)
    for gpu.capability, given in (((9, 0), on_new), ((7, 5), on_old)):
        for dtype in ("auto", "int16", "int8", "int4"):
            assert kernels_for(checkpoint, CUDA, dtype, 1).weights.name == given


def test_a_classifiers_integers_are_not_served_as_float16(without_triton):
    recipe = BatchRecipe(ClassifierCheckpoint.open(digits_folder()), "cuda", "int16", None, 1)
    assert batch_loading.load_classifier_engine(recipe)[1].dtype == "float32"


class WrongOnLongSequences(TorchKernels):
    name, compiles_on_demand = "triton", True

    def attention(self, queries, pages, batch, scale, window=None):
        return super().attention(queries, pages, batch, scale, window or 128)


class FailsToCompile(TorchKernels):
    name, compiles_on_demand = "triton", True

    def norm(self, x, norm):
        if len(x) == 1:  # which the self-check never has
            raise RuntimeError("ptxas failed")
        return super().norm(x, norm)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "cause"), [(WrongOnLongSequences, "attention is off by"), (FailsToCompile, "ptxas")]
)
def test_a_fault_at_the_models_own_sizes_lands_on_torch(
    models, monkeypatch, caplog, backend, cause
):
    compare_with_reference(faulty := backend(CPU, FLOAT32))
    monkeypatch.setattr(loading, "choose_kernels", lambda *_: faulty)
    assert_matches_transformers(*models["qwen3"])
    assert re.search(f"FALLING BACK TO TORCH'S .* at this model's sizes: .*{cause}", caplog.text)


@pytest.mark.slow
def test_an_encoder_is_warmed_up_and_falls_back_too(tmp_path, monkeypatch, caplog):
    save_tiny_encoder(tmp_path)
    monkeypatch.setattr(batch_loading, "kernels_for", lambda *_: FailsToCompile(CPU, FLOAT32))
    recipe = BatchRecipe(EncoderCheckpoint.open(tmp_path), "cpu", "auto", None, 1, False, 64, 160)
    assert batch_loading.load_encoder_engine(recipe)[1].kernels == "torch"
    assert "ptxas failed" in caplog.text


def test_a_classifiers_error_shows_when_it_loads(monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("cuBLAS error")

    monkeypatch.setattr(batch_loading, "choose_device", lambda _: CUDA)
    monkeypatch.setattr(TorchKernels, "linear", fail)
    recipe = BatchRecipe(ClassifierCheckpoint.open(digits_folder()), "cuda", "float32", None, 1)
    with pytest.raises(RuntimeError, match="cuBLAS error"):
        batch_loading.load_classifier_engine(recipe)


def test_cuda_without_a_gpu_is_a_clear_error(models, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(DeviceError, match=r"device cuda was asked for, but torch .* (GPU|CUDA)"):
        open_engine(models["gpt2"][0], device="cuda")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("asked", "ranges", "given", "activations"),
    [
        ("auto", ValueRanges("BF16"), "bfloat16", torch.bfloat16),
        ("int16", ValueRanges(), "float16", torch.float16),
        ("int8", ValueRanges(), "int8", torch.float16),
        ("int8", ValueRanges(has_gates=True), "int8", torch.bfloat16),
        ("float32", ValueRanges(), "float32", torch.float32),
    ],
)
def test_triton_passes_its_self_check_and_is_chosen(interpreted, asked, ranges, given, activations):
    chosen = interpreted(interpreter.choose_for_a_gpu, asked, ranges)
    assert chosen == ("triton", True, given, activations)


@pytest.mark.parametrize(
    "backend",
    [
        "pipit_model.kernels.cuda.backend:CudaKernels",
        "pipit_model.kernels.reference:TorchKernels",
    ],
)
def test_cudnn_neither_uses_tf32_nor_plans_attention(monkeypatch, backend):
    pytest.importorskip("triton")
    monkeypatch.setattr("pipit_model.kernels.reference._gives_float32", lambda *_: False)
    torch.backends.cudnn.allow_tf32 = True
    torch.backends.cuda.enable_cudnn_sdp(True)
    resolve_name(backend)(CUDA, FLOAT32)
    assert not torch.backends.cudnn.allow_tf32
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_a_wrong_kernel_means_a_loud_fallback(monkeypatch, caplog):
    class Blind(ReferenceKernels):
        def attention(self, queries, pages, batch, scale, window=None):
            return super().attention(queries, pages, batch, 0.0)

    pytest.importorskip("triton")
    monkeypatch.setattr("pipit_model.kernels.cuda.backend.CudaKernels", lambda _, d: Blind(CPU, d))
    with caplog.at_level(logging.WARNING):
        assert type(choose_kernels(CUDA, "bfloat16", 1)) is TorchKernels
    assert "attention is off by" in caplog.text
    assert "FALLING BACK" in caplog.text


def test_missing_triton_means_a_loud_fallback(without_triton, caplog):
    with caplog.at_level(logging.WARNING):
        assert choose_kernels(CUDA, "float16", 1).name == "torch"
    assert "need Triton" in caplog.text
    assert "FALLING BACK" in caplog.text


def test_the_pool_follows_the_limits_and_the_free_memory():
    def pool_bytes(free, **options):
        limits = resolve_limits(
            EngineOptions(**options), "cuda", StateSizes(1024, GPT2_TOKEN_BYTES), free
        )
        return limits.pages * 16 * GPT2_TOKEN_BYTES

    assert pool_bytes(80 << 30) == 256 * 1024 * GPT2_TOKEN_BYTES
    assert pool_bytes(80 << 30, max_running=2) == 2 * 1024 * GPT2_TOKEN_BYTES
    assert 0.99 < pool_bytes(4 << 30) / (2 << 30) <= 1
    with pytest.raises(PoolTooLargeError, match="needs 9,216 MiB, but cuda has 4,096 MiB free"):
        pool_bytes(4 << 30, kv_cache_tokens=256 * 1024)


@pytest.mark.parametrize(
    ("failing", "message"),
    [
        (
            "blocks.Loader.matrix",
            "it had 900 MiB free, but the weights take 0 MiB in float16$",
        ),
        (
            "decoder.Decoder.new_cache",
            "it had 900 MiB free, .* the KV cache takes 24 MiB, .* --kv-cache-tokens",
        ),
    ],
)
def test_running_out_of_memory_gives_the_numbers(models, monkeypatch, failing, message):
    def allocate(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(loading, "choose_kernels", lambda *_: TorchKernels(CPU, FLOAT16))
    monkeypatch.setattr(f"pipit_model.decoders.{failing}", allocate)
    monkeypatch.setattr(loading, "free_bytes", lambda device: 900 << 20)
    with pytest.raises(DeviceError, match=message):
        open_engine(models["gpt2"][0], kv_cache_tokens=65536)
