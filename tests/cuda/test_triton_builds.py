"""What the interpreter cannot show: the kernels as Triton compiles them for real GPUs."""

from importlib.util import find_spec

import pytest

from tests.cuda import compiling
from tests.cuda.interpreter import DTYPES
from tests.support.tiny_models import save_tiny_model

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed"),
]

# What one program may have: on an H100, and on the smallest GPUs of compute capability 8.
SHARED_BYTES = {90: 227 << 10, 80: 99 << 10}
REGISTERS = 64 << 10
KERNELS = {
    *("_embed", "_normalise", "_linear", "_rotate_and_store", "_attend", "_merge"),
    *("_score", "_draw", "_report", "_attend_both_ways"),
}


@pytest.mark.parametrize("capability", SHARED_BYTES, ids="sm_{}".format)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_kernel_compiles_and_fits(builds, capability, dtype):
    kernels = builds[capability, dtype].result()
    assert {kernel.name for kernel in kernels} == KERNELS
    for kernel in kernels:
        assert kernel.shared_bytes <= SHARED_BYTES[capability], kernel
        assert kernel.registers * kernel.threads <= REGISTERS, kernel
        assert kernel.spilled_bytes == 0, kernel
        assert "tf32" not in kernel.instructions, kernel
        if kernel.name in ("_linear", "_attend") and dtype != "float32":
            assert kernel.instructions & {"wgmma", "mma.sync"}, kernel
            assert "cp.async" in kernel.instructions, kernel


def test_nothing_compiles_in_a_capture_or_while_serving(compiler, tmp_path):
    # Wide enough for the largest tile, and long enough for split attention.
    save_tiny_model(tmp_path, "llama", vocab_size=13000, max_position_embeddings=1200)
    at_load, late = compiler.submit(compiling.count_compilations, tmp_path).result()
    assert at_load > len(KERNELS)
    assert late == []
