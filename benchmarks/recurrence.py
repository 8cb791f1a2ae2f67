"""Random weights of Qwen3.5-0.8B's shape, beside a dense model of as many weights."""

import argparse
import random
import statistics
import sysconfig
from contextlib import ExitStack, closing
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import save_file

from benchmarks.compare.processes import Server
from pipit_server.bench.workloads import WORKLOADS

_VOCAB = 248_320
_SHARED = {"vocab_size": _VOCAB, "hidden_size": 1024, "num_hidden_layers": 24}
_SHAPES = {
    "qwen3_5_text": {"intermediate_size": 3584, "num_attention_heads": 8, "head_dim": 256}
    | {"num_key_value_heads": 2, "linear_num_key_heads": 16, "linear_num_value_heads": 16},
    "qwen3": {"intermediate_size": 4704, "num_attention_heads": 16, "head_dim": 128}
    | {"num_key_value_heads": 8},
}
_FIGURES = {"solo": "output_tokens_per_second", "long": "prompt_tokens_per_second"}


def save_random(family: str, folder: Path) -> None:
    config = transformers.AutoConfig.for_model(
        family, **_SHARED, **_SHAPES[family], tie_word_embeddings=True
    )
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    weights = {
        name: (torch.randn(p.shape) * 0.02 + name.endswith("norm.weight")).bfloat16()
        for name, p in model.named_parameters()
    }
    print(f"{family}: {model.num_parameters():,} parameters")
    config.save_pretrained(folder)
    words = tokenizers.models.WordLevel({f"w{n}": n for n in range(_VOCAB)}, "w0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    save_file(weights, folder / "model.safetensors")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recurrence", description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("build/recurrence"), help="for 3 GB")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    with ExitStack() as stack:
        servers = []
        for family in _SHAPES:
            if not (args.folder / family / "model.safetensors").exists():
                save_random(family, args.folder / family)
            command = [f"{sysconfig.get_path('scripts')}/pipit", "serve", str(args.folder / family)]
            command += ["--dtype", args.dtype, "--speculation", "off", "--grpc-port", "0"]
            servers.append(stack.enter_context(closing(Server(command, "pipit"))))
            servers[-1].wait_until_ready()
        for name, figure in _FIGURES.items():
            workload, ratios = WORKLOADS[name].resized(None, 1 if name == "solo" else 2), []
            for seed in random.sample(range(10**6), args.repeats):
                recurrent, dense = (each.measure(name, workload, seed)[figure] for each in servers)
                ratios.append(recurrent / dense)
                print(f"{name}: {recurrent} tokens/s, and the dense model {dense}", flush=True)
            print(f"{name}: a median ratio of {statistics.median(ratios):.2f}")


if __name__ == "__main__":
    main()
