"""Each Triton kernel against the reference. On the CPU, the interpreter runs the first case."""

from collections.abc import Callable
from typing import Any

from benchmarks.gpu_check.cublas import CublasKernels
from pipit_model.kernels.cuda.backend import CudaKernels
from pipit_model.kernels.definitions import DeltaNet
from pipit_model.kernels.devices import choose_device
from pipit_model.kernels.formats import FLOAT16, FLOAT32, FORMATS
from pipit_model.kernels.reference_check import compare_with_reference
from pipit_model.kernels.torch_selection import torch_kernels
from tests.support import delta_cases, expert_cases, sampling_cases
from tests.support import kernel_cases as cases

# The 16-bit kernels round the operands of their products, and the reference does not.
_TOLERANCE = {"float32": 2e-4, "float16": 2e-2, "bfloat16": 1.5e-1, "int8": 2e-2}
_DECODES = [(end - 1, end) for end in (1, 15, 16, 17, 127, 128, 129, 1000)]
_HEADS = [(12, 12, 64), (32, 8, 64), (9, 3, 80), (16, 8, 128)]

# The arguments of each case, after the backend and the tolerance.
_CASES: dict[str, tuple[Callable[..., None], list[tuple[Any, ...]]]] = {
    "embed": (cases.check_embed, [(130, 37), (50257, 768)]),
    "norm": (cases.check_norm, [("layer", 2, 17), ("layer", 300, 768), ("rms", 300, 2048)]),
    "linear": (
        cases.check_linear,
        [
            (3, 33, 21, "gelu", True),
            (3, 64, 64, "relu"),
            *((rows, 768, 3072, "gelu_tanh") for rows in (1, 33, 600)),
            *((rows, 8192, 2048, None, True) for rows in (16, 256, 800)),
            *((rows, 2048, 8192, "silu", True) for rows in (1, 17, 257)),
            *((rows, 768, 50257) for rows in (1, 32, 256)),
        ],
    ),
    "rotate_and_store": (
        cases.check_rotate_and_store,
        [(2, 1, 10, True, True), (12, 12, 64, False, False), (32, 8, 64, True, False)],
    ),
    "self_attention": (cases.check_self_attention, [()]),
    "adapters": (cases.check_adapters, [()]),
    "delta_rule": (
        delta_cases.check_delta_rule,
        [(DeltaNet(2, 4, 12, 20, 4),), (DeltaNet(16, 32, 128, 128, 4),)],
    ),
    "experts": (expert_cases.check_experts, [(5, 37, 21, 3, 2), (300, 1024, 512, 8, 3)]),
    "attention": (
        cases.check_attention,
        [
            ([(1, 3)], 2, 1, 7),
            *(([(0, 333), *_DECODES, (14, 70)], *heads) for heads in _HEADS),
            *((_DECODES, *heads) for heads in _HEADS),
            ([(2999, 3000), (4, 5)], 32, 8, 64),  # split among programs
            ([(2999, 3000), (700, 701)], 4, 1, 256, 512),
            ([(0, 700), (999, 1000)], 4, 1, 256, 512),
            ([(end - 1, end) for end in range(1, 301)], 12, 12, 64),
        ],
    ),
}


def check_kernel(kernel: str, device: str, dtype: str) -> str:
    kernels = CudaKernels(choose_device(device), FORMATS[dtype])
    case, every = _CASES[kernel]
    chosen = every if device == "cuda" else every[:1]
    return _run_all([(case, kernels, _TOLERANCE[dtype], *arguments) for arguments in chosen])


def check_start_up(device: str, dtype: str) -> str:
    compare_with_reference(CudaKernels(choose_device(device), FORMATS[dtype]))
    return "agrees"


def check_yardstick(device: str) -> str:
    compare_with_reference(CublasKernels(choose_device(device), FLOAT16))
    return "agrees"


def check_fallback(device: str, dtype: str) -> str:
    compare_with_reference(torch_kernels(choose_device(device), FORMATS[dtype]))
    return "agrees"


def check_sampler(device: str) -> str:
    kernels = CudaKernels(choose_device(device), FLOAT32)
    sizes = [(300, 150), (50257, 48), (128256, 24)] if device == "cuda" else [(17, 1)]
    return _run_all(
        [
            (sampling_cases.check_bad_rows_fail_alone, kernels),
            (sampling_cases.check_several_draws_of_one_sequence, kernels),
            *(
                (sampling_cases.check_sampling, kernels, vocab, rows, vocab // 16, masked, ties)
                for vocab, rows in sizes
                for masked, ties in [(False, False), (True, True)]
            ),
        ]
    )


def _run_all(calls: list[tuple[Any, ...]]) -> str:
    failures = []
    for case, kernels, *arguments in calls:
        try:
            case(kernels, *arguments)
        except AssertionError as error:
            failures.append(f"{case.__name__}{str(arguments)[:120]}: {error}")
    assert not failures, "\n".join(failures)
    return f"{len(calls)} of {len(calls)} cases"
