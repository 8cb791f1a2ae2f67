"""Opens a decoder's folder, and checks all of it before any weight is loaded."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pipit_model.checkpoint import gpt2, llama
from pipit_model.checkpoint.config import Config
from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.checkpoint.layout import DecoderLayout
from pipit_model.checkpoint.lora import Adapter
from pipit_model.checkpoint.source import CONFIG_FILE, has_tokenizer
from pipit_model.checkpoint.tensors import TensorIndex, fingerprint, weight_files
from pipit_model.spec import DecoderSpec

Family = Callable[[Config, TensorIndex], tuple[DecoderSpec, DecoderLayout]]
FAMILIES: dict[str, Family] = {
    "gpt2": gpt2.describe,
    "llama": llama.describe,
    "qwen2": llama.describe,
    "qwen3": llama.describe,
}

_TEXT_ARCHITECTURE = re.compile(r"(LMHead|DoubleHeads|GPT2|Llama|Qwen\d)Model$|ForCausalLM$")
_IN_A_BLOCK = re.compile(r"(^|\.)(h|layers)\.\d+\.")
_BUFFER = re.compile(r"\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)$")


@dataclass(frozen=True)
class DecoderCheckpoint:
    tokenizer_folder: Path
    spec: DecoderSpec
    layout: DecoderLayout
    eos_token_ids: frozenset[int]
    files: tuple[Path, ...]  # all that decides the logits

    @classmethod
    def open(cls, folder: Path) -> "DecoderCheckpoint":
        """`folder` holds a model, or a LoRA adapter that names its base."""
        adapter = Adapter.find(folder)
        base = adapter.locate_base() if adapter else folder
        config = Config.read(base / CONFIG_FILE)
        describe = choose_family(config)
        index, files = TensorIndex.read(base), (config.path, *weight_files(base))
        if adapter:
            config, index = adapter.apply(config, index)
            files = (*files, adapter.config.path, adapter.weights)
        spec, layout = describe(config, index)
        _refuse_unused(index, layout)
        generation = Config.read(base / "generation_config.json", optional=True)
        eos = frozenset(config.token_ids("eos_token_id") + generation.token_ids("eos_token_id"))
        return cls(folder if has_tokenizer(folder) else base, spec, layout, eos, files)

    @property
    def parameters(self) -> int:
        return sum(part.parameters for _, part in self.layout.parts())

    def version(self) -> str:
        """Identifies the weights. For a folder outside the hub's cache, this reads them all."""
        return fingerprint(self.files)

    @property
    def half_dtype(self) -> str:
        """The 16-bit floats that suit it: its own if those are bfloat16, else float16."""
        return "bfloat16" if self.layout.blocks[0].qkv.weights[0].dtype == "BF16" else "float16"


def choose_family(config: Config) -> Family:
    describe = config.choice("model_type", FAMILIES)
    if not _TEXT_ARCHITECTURE.search(_architecture(config)):
        raise config.error("architectures", "a model that generates text")
    config.refuse("quantization_config")
    return describe


def _architecture(config: Config) -> str:
    names = config.get("architectures") or ["ForCausalLM"]
    return str(names[0] if isinstance(names, list) else names)


def _refuse_unused(index: TensorIndex, layout: DecoderLayout) -> None:
    """A block weight that we would skip means that we would compute some other model."""
    used = {tensor for _, part in layout.parts() for tensor in part.tensors}
    for name, tensor in index.tensors.items():
        matters = name == "lm_head.bias" or (_IN_A_BLOCK.search(name) and not _BUFFER.search(name))
        if matters and tensor not in used:
            raise CheckpointError(
                f"{tensor.path} holds `{name}`, which the model in config.json has no place for"
            )
