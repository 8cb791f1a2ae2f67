"""The start-up check, and the loud fallback."""

import json
import sys

import numpy as np
import pytest

import pipit_model.kernels.cpu
from pipit_model.kernels import selection
from pipit_model.kernels.cpu import known_results
from pipit_model.kernels.cpu.backend import CpuKernels, variants
from pipit_model.kernels.devices import DeviceError
from pipit_model.kernels.formats import ValueRanges, suited_formats
from pipit_model.kernels.selection import choose_kernels
from pipit_model.kernels.self_check import exercise
from tests.support.engines import open_engine
from tests.support.kernel_cases import CPU
from tests.support.known_results import all_checksums
from tests.support.plain_reference import PlainReference
from tests.support.references import assert_matches_transformers
from tests.support.tiny_models import save_tiny_model

TOLERANCE = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}  # of the largest value


def test_the_fastest_variant_is_chosen_quietly(caplog):
    assert choose_kernels(CPU, "float16", 2).name == f"c-{variants()[0]}"
    assert not caplog.text


@pytest.mark.parametrize(("asked", "given"), [("auto", "int16"), ("float16", "float16")])
def test_auto_is_int16_on_the_c_kernels(asked, given):
    assert choose_kernels(CPU, asked, 2, ValueRanges("BF16")).weights.name == given


@pytest.mark.parametrize(
    ("asked", "saved", "given"),
    [
        ("auto", "BF16", "bfloat16"),
        ("auto", "F16", "float16"),
        ("auto", "F32", "float32"),
        ("int16", "BF16", "bfloat16"),
        ("int4", "F32", "float32"),
        ("float16", "F32", "float16"),
    ],
)
def test_auto_is_floats_on_the_fallback(monkeypatch, asked, saved, given):
    monkeypatch.setattr("pipit_model.kernels.cpu.backend.variants", list)
    kernels = choose_kernels(CPU, asked, 2, ValueRanges(saved, has_gates=True))
    assert (kernels.name, kernels.weights.name) == ("reference", given)


def test_a_backend_that_is_wrong_is_not_used(monkeypatch, caplog):
    attention = CpuKernels.attention
    monkeypatch.setattr(CpuKernels, "attention", lambda *arguments: attention(*arguments) * 1.05)
    kernels = choose_kernels(CPU, "float16", 2)
    assert (kernels.name, kernels.deterministic) == ("reference", False)
    assert "attention is off" in caplog.text
    assert "FALLING BACK" in caplog.text


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_one_wrong_value_fails_the_self_check(monkeypatch, caplog, dtype):
    scale = CpuKernels.scale

    def scale_with_a_slip(*arguments):
        out = scale(*arguments)
        out[-1, -1] += 0.01
        return out

    monkeypatch.setattr(CpuKernels, "scale", scale_with_a_slip)
    assert choose_kernels(CPU, dtype, 2).name == "reference"
    assert "scale is off" in caplog.text


@pytest.mark.parametrize("variant", variants())
def test_the_stored_checksums_are_of_results_that_the_reference_gives_too(variant):
    assert json.loads(known_results.STORED.read_text()) == all_checksums(variant)
    for has_large_keys in (False, True):
        for weights in suited_formats(ValueRanges(has_large_keys=has_large_keys)).values():
            results, expected = (
                exercise(kernels, known_results.tiny_sizes(weights), known_results.portable_noise())
                for kernels in (CpuKernels(weights, 2, variant), PlainReference(CPU, weights))
            )
            # In bytes each product is off by 2%, and up to four follow each other here.
            tolerance = 0.1 if weights.is_rotated else TOLERANCE[weights.dtype.name]
            assert results.pop("sample").tolist() == expected["sample"].tolist()
            for name, result in results.items():
                error, size = np.abs(result - expected[name]).max(), np.abs(expected[name]).max()
                assert error <= tolerance * size, name


def test_with_neither_the_c_kernels_nor_torch_a_load_says_so(monkeypatch):
    monkeypatch.setattr("pipit_model.kernels.cpu.backend.variants", list)
    monkeypatch.setattr(selection, "has_torch", lambda: False)
    with pytest.raises(DeviceError, match=r"C kernels cannot run here.* needs torch.* install"):
        choose_kernels(CPU, "auto", 2)


def test_deterministic_refuses_the_fallback(monkeypatch, tmp_path):
    save_tiny_model(tmp_path, "qwen3")
    assert open_engine(tmp_path, deterministic=True).runner.decoder.kernels.deterministic
    monkeypatch.setattr("pipit_model.kernels.cpu.backend.variants", list)
    with pytest.raises(DeviceError, match="only the reference kernels work here"):
        open_engine(tmp_path, deterministic=True)


def test_without_the_extension_a_model_still_runs(monkeypatch, caplog, tmp_path):
    for module in ("backend", "_native"):
        monkeypatch.delattr(pipit_model.kernels.cpu, module)
        monkeypatch.setitem(sys.modules, f"pipit_model.kernels.cpu.{module}", None)
    assert_matches_transformers(tmp_path, save_tiny_model(tmp_path, "qwen3"))
    assert "Install a C compiler" in caplog.text
    assert "FALLING BACK" in caplog.text
