# mypy: allow-untyped-decorators
"""Chained launches: from sm_90 on, a kernel starts while the one before it is still running.

A decode step is over a hundred kernels of a few microseconds each, so the gaps between them would
take as long as the work. A chained kernel must call `await_inputs` before it reads or writes
anything but weights, and before it returns.
"""

from functools import cache
from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

_REGISTERS = 1 << 16  # of one multiprocessor


def launch_options(warps: int = 4) -> dict[str, Any]:
    """For every kernel. Each takes `CHAINED`, and Triton itself takes the rest."""
    if triton.knobs.runtime.interpret:
        return {"CHAINED": False}
    is_chained = _architecture() >= 90
    return {
        "CHAINED": is_chained,
        "launch_pdl": is_chained,
        "enable_fp_fusion": False,  # or each tile would fuse other multiplications and additions
        "num_warps": warps,
        # All that the warps can have. Left to itself, ptxas spills to fit one more program.
        "maxnreg": min(_REGISTERS // (32 * warps), 255),
    }


def has_large_shared_memory() -> bool:
    """Whether a program may have 227 KB, as on an H100 or a B200. Some GPUs give only 99 KB."""
    return not triton.knobs.runtime.interpret and _architecture() in (90, 100)


def _architecture() -> int:
    return _architecture_of(triton.runtime.driver.active.get_current_device())


@cache
def _architecture_of(device: int) -> int:
    return int(triton.runtime.driver.active.get_current_target().arch)


@triton.jit
def await_inputs(CHAINED: tl.constexpr) -> None:
    """Waits for the kernel before this one, and lets the one after it start."""
    if CHAINED:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(starts: tl.tensor, sizes: tl.tensor) -> None:
    """Begins to bring ranges of bytes into the L2 cache. Both ends must be multiples of 16."""
    tl.inline_asm_elementwise(
        "{ .reg .pred wanted; setp.gt.s32 wanted, $2, 0; "
        "@wanted cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0; }",
        "=r,l,r",
        [starts, sizes],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )
