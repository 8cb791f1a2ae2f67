"""Triton's own launch path with no GPU behind it: kernels are specialised, but never run."""

import json
import re
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple


class Build(NamedTuple):
    name: str
    shared_bytes: int
    registers: int
    spilled_bytes: int
    threads: int
    instructions: frozenset


def record_launches(capability):
    """Returns a dict that gains an entry whenever a launch would have to compile a kernel."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    target, variants = GPUTarget("cuda", capability, 32), {}
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: capability,  # Triton keeps one target for each device
            get_current_stream=lambda device: 0,
            get_current_target=lambda: target,
        )
    )

    def skip_compiling(*, key, fn, compile, **_):
        source = ASTSource(
            fn.jit_function, compile["signature"], compile["constants"], compile["configs"][0]
        )
        chosen = json.loads(compile["specialization_data"])["options"]
        names = ("num_warps", "num_stages", "maxnreg", "enable_fp_fusion", "launch_pdl")
        options = {name: chosen[name] for name in names}
        variants[fn.name, key] = (source, target, options)
        return True

    triton.knobs.runtime.jit_cache_hook = skip_compiling
    return variants


def build(source, target, options):
    import triton

    kernel = triton.compile(source, target=target, options=options)
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    marks = frozenset(re.findall(r"wgmma|mma\.sync|tf32|cp\.async", kernel.asm["ptx"]))
    threads = 32 * options["num_warps"]
    return Build(kernel.name, kernel.metadata.shared, registers, stack, threads, marks)
