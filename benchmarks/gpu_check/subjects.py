"""What is checked: the models' shapes, and the sizes of the work. No torch here."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


class Workload(NamedTuple):
    streams: int
    prompt_tokens: int
    new_tokens: int


@dataclass(frozen=True)
class Subject:
    name: str
    family: str
    config: tuple[tuple[str, object], ...]  # for transformers
    dtype: str
    device: str
    folder: Path  # where its random weights are saved
    long_prompt: int
    workloads: tuple[Workload, ...]

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"

    @property
    def encoder_folder(self) -> Path:
        """Of random weights in all-MiniLM-L6-v2's shape, which are served beside GPT-2."""
        return self.folder.with_name("encoder")

    @property
    def long_workload(self) -> Workload:
        return Workload(1, self.long_prompt, self.workloads[0].new_tokens)


_LLAMA_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
}
_TINY_LLAMA = _LLAMA_1B | {
    "vocab_size": 300,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 128,
    "initializer_range": 0.2,
}
_TINY_GPT2 = {"vocab_size": 300, "n_embd": 32, "n_head": 2, "n_layer": 1, "n_positions": 128}


def subjects(root: Path, device: str) -> list[Subject]:
    models: list[tuple[str, str, dict[str, object], str, int]]
    if device == "cuda":
        workloads = tuple(Workload(streams, 16, 128) for streams in (1, 32, 256))
        models = [
            ("GPT-2", "gpt2", {}, "float16", 880),  # the default config is that of GPT-2 124M
            ("Llama-3.2-1B", "llama", {**_LLAMA_1B}, "bfloat16", 4000),
        ]
    else:
        workloads = (Workload(1, 4, 3), Workload(3, 4, 3))
        models = [
            ("tiny GPT-2", "gpt2", {**_TINY_GPT2}, "float16", 40),
            ("tiny Llama", "llama", {**_TINY_LLAMA}, "bfloat16", 40),
        ]
    return [
        Subject(name, family, tuple(config.items()), dtype, device, root / family, long, workloads)
        for name, family, config, dtype, long in models
    ]
