"""`python -m tests.operations.soak --minutes 10`"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

from pipit_model.checkpoint.source import locate
from pipit_server.kinds import checkpoint_type
from tests.operations.soak.run import soak
from tests.support.tiny_decoder import save_tiny_decoder

parser = argparse.ArgumentParser(description="Soak a server of its own, on loopback.")
parser.add_argument("--minutes", type=int, default=10, help="the worker is killed once in each")
parser.add_argument("--model", help="a language model (default: a tiny one with random weights)")
parser.add_argument("--threads", type=int, default=1)
args = parser.parse_args()

with tempfile.TemporaryDirectory() as folder:
    if args.model is None:
        save_tiny_decoder(Path(folder), locate("openai-community/gpt2", checkpoint_type))
    model = locate(args.model or folder, checkpoint_type)
    figures, faults = soak(model, 60 * args.minutes, kills=args.minutes, threads=args.threads)
for name, value in figures.items():
    print(f"{name:<34}{value}")
print(*faults or ["Passed."], sep="\n")
sys.exit(bool(faults))
