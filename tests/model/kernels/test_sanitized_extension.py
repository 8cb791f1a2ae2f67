"""The kernels' and the binding's own tests once more, on an extension built with ASan and UBSan."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.c_builds import SOURCES, build

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
FLAGS = [
    "-O1",
    "-fPIC",
    "-shared",
    f"-I{sysconfig.get_path('include')}",
    "-fsanitize=address,undefined",
    "-fno-sanitize-recover",
]

WITH_THAT_BUILD = """
import importlib.util, sys, pytest
spec = importlib.util.spec_from_file_location("pipit_model.kernels.cpu._native", sys.argv[1])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
from pipit_model.kernels.cpu import backend
assert backend._native.__file__ == sys.argv[1]
sys.exit(pytest.main(["-q", "-s", "--noconftest", "-p", "no:cacheprovider", *sys.argv[2:]]))
"""


@pytest.mark.timeout(900)
@pytest.mark.skipif(sys.platform != "linux", reason="preloads the sanitizer as Linux does")
def test_the_extension_passes_its_tests_under_the_sanitizers(tmp_path):
    library = build(tmp_path / "_native.so", SOURCES / "module.c", "gcc", FLAGS)
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    environment = {
        "LD_PRELOAD": f"{runtime} libstdc++.so.6",
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",  # Python never frees everything
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    tests = [
        HERE / "test_cpu_kernels.py",
        HERE / "test_picture_kernels.py",
        HERE / "test_binding.py",
    ]
    result = subprocess.run(
        [sys.executable, "-c", WITH_THAT_BUILD, library, *tests],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
