"""The C kernels in other builds: for Arm under an emulator, and under the sanitizers."""

import os
import platform
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from pipit_model.kernels.cpu.backend import variants

SOURCES = Path(__file__).parents[3] / "model/pipit_model/kernels/cpu/csrc"
DRIVER = Path(__file__).with_name("driver.c")


def require(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {' and '.join(missing)}")


def run_driver(folder, compiler, flags, threads, emulator=()):
    """Each variant's checksum. The driver fails if any result is off."""
    require(compiler, *emulator)
    flags = [
        *flags,
        "-std=gnu11",
        "-ffp-contract=off",
        "-pthread",
        "-Wall",
        "-Werror",
        f"-I{SOURCES}",
    ]

    def compile_one(source):
        target = folder / f"{source.stem}.o"
        subprocess.run([compiler, *flags, "-c", source, "-o", target], check=True)
        return target

    sources = [DRIVER, *(path for path in SOURCES.glob("*.c") if path.name != "module.c")]
    with ThreadPoolExecutor() as pool:
        objects = list(pool.map(compile_one, sources))
    subprocess.run([compiler, *flags, *objects, "-lm", "-o", folder / "driver"], check=True)
    result = subprocess.run(
        [*emulator, folder / "driver", str(threads)], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return dict(line.split() for line in result.stdout.splitlines())


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    """Under ASan and UBSan, on buffers of exactly the stated sizes."""
    flags = [
        "-O1",
        "-g",
        "-fsanitize=address,undefined,float-cast-overflow",
        "-fno-sanitize-recover",
    ]
    return run_driver(tmp_path_factory.mktemp("native"), "cc", flags, threads=3)


def test_every_native_variant_is_clean_under_the_sanitizers_and_gives_the_same_bits(native):
    assert list(native) == variants()
    assert len(set(native.values())) == 1


@pytest.mark.skipif(platform.machine() != "x86_64", reason="NEON is native here")
def test_neon_gives_the_same_bits(native, tmp_path):
    emulated = run_driver(
        tmp_path, "aarch64-linux-gnu-gcc", ["-O3", "-static"], 1, ["qemu-aarch64"]
    )
    assert emulated == {"neon": native["avx2"]}
