"""The C kernels in other builds: by clang, under the sanitizers, and for emulated processors."""

import os
import platform
import re
import subprocess
from pathlib import Path

import pytest

from pipit_model.kernels.cpu.backend import variants
from tests.support.c_builds import build
from tests.support.programs import require

pytestmark = pytest.mark.slow

DRIVER = Path(__file__).with_name("driver.c")
BARE_METAL = Path(__file__).with_name("bare_metal")


def run_driver(folder, compiler, flags, threads, emulator=(), front=DRIVER):
    """Each variant's checksum. The driver fails if any result is off."""
    for program in emulator:
        require(program)
    driver = build(folder / "driver", front, compiler, flags)
    result = subprocess.run([*emulator, driver, str(threads)], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return dict(line.split() for line in result.stdout.splitlines())


def run_in_bochs(folder):
    """The checksums of the static driver in `folder`, on an emulated Ice Lake."""
    subprocess.run(["cc", "-c", BARE_METAL / "rom.S", "-o", "rom.o"], cwd=folder, check=True)
    subprocess.run(["objcopy", "-Obinary", "-j.text", "rom.o", "rom.bin"], cwd=folder, check=True)
    result = subprocess.run(
        ["bochs", "-q", "-f", BARE_METAL / "bochsrc"],
        cwd=folder,
        env={**os.environ, "TERM": "dumb"},
        input="continue\nquit\n",  # Debian's build starts in its debugger
        capture_output=True,
        text=True,
        timeout=300,
    )
    output = re.search(r"^begin\n(.*)^exit 0$", result.stdout, re.DOTALL | re.MULTILINE)
    assert output, result.stdout + result.stderr
    return dict(line.split() for line in output[1].splitlines())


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


def test_clang_gives_the_same_bits(native, tmp_path):
    assert run_driver(tmp_path, "clang", ["-O3"], threads=5) == native


@pytest.mark.skipif(platform.machine() != "x86_64", reason="NEON is native here")
def test_neon_gives_the_same_bits(native, tmp_path):
    emulated = run_driver(
        tmp_path, "aarch64-linux-gnu-gcc", ["-O3", "-static"], 1, ["qemu-aarch64"]
    )
    assert emulated == dict.fromkeys(["neon-dot", "neon"], native["avx2"])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs the cross compiler")
def test_clang_gives_the_same_bits_for_apples_processors(native, tmp_path):
    require("aarch64-linux-gnu-gcc")  # for its linker and libc
    like_macos = ["-mcpu=apple-m1", "-fsigned-char", "-U__linux__"]
    flags = ["-O3", "-static", "--target=aarch64-linux-gnu", *like_macos]
    emulated = run_driver(tmp_path, "clang", flags, 1, ["qemu-aarch64"])
    assert emulated == dict.fromkeys(["neon-dot", "neon"], native["avx2"])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 compiler and AVX2")
@pytest.mark.skipif("avx-vnni" in variants(), reason="AVX-VNNI is native here")
def test_avx_vnni_gives_the_same_bits(native, tmp_path):
    front = DRIVER.with_name("avx_vnni_emulator.c")
    assert run_driver(tmp_path, "cc", ["-O3"], 1, front=front) == {"avx-vnni": native["avx2"]}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 compiler and AVX2")
@pytest.mark.skipif("avx512-vnni" in variants(), reason="AVX-512 and its VNNI are native here")
def test_avx512_gives_the_same_bits(native, tmp_path):
    require("bochs")
    # Bochs 2.7 rounds ties to float16 away from zero, where processors round them to even.
    # Setting the lowest bit makes AVX2 do the same here, and leaves the AVX-512 code as shipped.
    narrow = "__builtin_ia32_vcvtps2ph256"
    ties_away = f"-D{narrow}(x, mode)={narrow}((__v8sf)((__v8si)(x) | 1), mode)"
    # The ROM holds 2 MiB, so the variant that an Ice Lake cannot run is left out.
    flags = ["-O3", "-fwrapv", "-fPIC", "-static", "-s", "-DKNOWS_AVX_VNNI=0", ties_away]
    like_bochs = run_driver(tmp_path, "cc", flags, threads=1)
    emulated = run_in_bochs(tmp_path)
    assert emulated["avx512-vnni"] == emulated["avx512"] in (native["avx2"], like_bochs["avx2"])
