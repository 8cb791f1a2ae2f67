"""Checks and times the CUDA path: `python -m benchmarks.gpu_check`, from the checkout's root."""

import os
import sys
from pathlib import Path

# So that nothing has to be installed.
_ROOT = Path(__file__).resolve().parents[2]
sys.path[:0] = _SOURCES = [str(_ROOT / name) for name in ("model", "server", "proto", "clients")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*_SOURCES, os.environ.get("PYTHONPATH")]))
