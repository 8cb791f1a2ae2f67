"""Builds the C kernels with other compilers and flags than the installed extension's."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.programs import require

SOURCES = Path(__file__).parents[2] / "model/pipit_model/kernels/cpu/csrc"
_FLAGS = ["-std=gnu11", "-ffp-contract=off", "-pthread", "-Wall", "-Werror", f"-I{SOURCES}"]


def build(target, front, compiler, flags):
    """Links the kernels with `front`, which is the Python binding or a program that calls them."""
    require(compiler)
    command = [compiler, *flags, *_FLAGS]

    def compile_one(source):
        compiled = target.with_name(f"{source.stem}.o")
        subprocess.run([*command, "-c", source, "-o", compiled], check=True)
        return compiled

    sources = [front, *(path for path in SOURCES.glob("*.c") if path.name != "module.c")]
    with ThreadPoolExecutor() as pool:
        objects = list(pool.map(compile_one, sources))
    subprocess.run([*command, *objects, "-lm", "-o", target], check=True)
    return target
