"""The processor, and the two ceilings that bound any engine on it."""

import os
import platform
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from pipit_server.bench.errors import BenchError

_FEATURES = ("avx2", "avx512f", "avx_vnni", "avx512_vnni", "avx512_bf16", "amx_tile", "asimd")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))


def features() -> list[str]:
    flags = Path("/proc/cpuinfo").read_text().split() if sys.platform == "linux" else []
    return [feature for feature in _FEATURES if feature in flags]


def describe_machine() -> dict[str, Any]:
    cpu_info = Path("/proc/cpuinfo").read_text()
    name = re.search(r"^model name\s*: (.+)$", cpu_info, re.MULTILINE)
    gflops, read_rate = _measure_ceilings()
    return {
        "processor": name[1] if name else platform.machine(),
        "features": features(),
        "cores": usable_cores(),
        "fp32_gflops": gflops,
        "read_gb_per_second": read_rate,
    }


def _measure_ceilings() -> tuple[float, float]:
    compiler = os.environ.get("CC", "cc")
    source = Path(__file__).with_name("ceilings.c")
    flags = ["-O3", "-march=native", "-ffp-contract=fast", "-pthread"]
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder) / "ceilings"
        try:
            subprocess.run([compiler, *flags, source, "-o", program], check=True)
            output = subprocess.check_output([program, str(usable_cores())], text=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise BenchError(f"cannot measure the machine's ceilings: {error}") from None
    gflops, read_rate = output.split()
    return float(gflops), float(read_rate)
