"""What eight LoRA adapters of rank 16, on every matrix of the blocks, cost beside their base."""

import argparse
import itertools
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import httpx
import peft
import psutil
import transformers

from benchmarks.compare.contenders import MODELS, Contender
from benchmarks.compare.installation import Installation
from benchmarks.compare.processes import Server
from pipit_server.bench.client import LoadClient, RecordedReply
from pipit_server.bench.driver import measure
from pipit_server.bench.workloads import WORKLOADS, LoadRequest

_NAMES = [f"adapter-{number}" for number in range(8)]


class _InTurn(LoadClient):
    """Sends each request to the next of the models."""

    def __init__(self, url: str, models: list[str]) -> None:
        self._clients = itertools.cycle([LoadClient(url, model) for model in models])

    async def record(
        self, request: LoadRequest, on_first_event: Callable[[], None] | None = None
    ) -> RecordedReply:
        return await next(self._clients).record(request, on_first_event)


def _save_adapters(model: str, root: Path) -> None:
    for name in _NAMES:
        settings = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
        base = transformers.AutoModelForCausalLM.from_pretrained(model)
        peft.get_peft_model(base, settings).save_pretrained(root / name)


def _resident_megabytes() -> float:
    return sum(child.memory_info().rss for child in psutil.Process().children(recursive=True)) / 1e6


def _compare(url: str, root: Path, repeats: int) -> None:
    admin = httpx.Client(base_url=url, headers={"authorization": "Bearer admin"}, timeout=60)
    base = admin.get("/info").json()["models"][0]["name"]

    def slowest(method: str) -> float:
        seconds = []
        for name in _NAMES:
            body, start = {"source": str(root / name)} if method == "PUT" else None, time.time()
            admin.request(method, f"/admin/models/{name}", json=body).raise_for_status()
            seconds.append(time.time() - start)
        return max(seconds)

    before = _resident_megabytes()
    print(f"slowest load: {slowest('PUT'):.2f} s")
    added = (_resident_megabytes() - before) / len(_NAMES)
    size = (root / _NAMES[0] / "adapter_model.safetensors").stat().st_size / 1e6
    print(f"each adds {added:.1f} MB, and its file has {size:.1f} MB")
    ratios = []
    for seed in random.sample(range(10**6), repeats):
        alone, mixed = (
            measure(_InTurn(url, names), "crowd", WORKLOADS["crowd"], seed).output_tokens_per_second
            for names in ([base], _NAMES)
        )
        ratios.append(mixed / alone)
        print(f"crowd: {alone} tokens/s on the base, {mixed} on the adapters", flush=True)
    print(f"ratio: {statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})")
    print(f"slowest unload: {slowest('DELETE'):.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.adapters", description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="smollm2")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        root, pipit = Path(folder), Contender("pipit", "pipit", "16-bit", model=args.model)
        _save_adapters(MODELS[args.model], root)
        command = Installation(root, None).command(pipit, "--admin-key admin")
        with closing(Server(command, "pipit")) as server:
            server.wait_until_ready()
            _compare(f"http://127.0.0.1:{server.port}", root, args.repeats)


if __name__ == "__main__":
    main()
