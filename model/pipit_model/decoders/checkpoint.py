"""Opens a decoder's folder, and checks all of it before any weight is loaded."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pipit_model.checkpoint.config import Config
from pipit_model.checkpoint.errors import HubDown
from pipit_model.checkpoint.hub import Snapshot
from pipit_model.checkpoint.lora import Adapter
from pipit_model.checkpoint.lora_pairs import LowRankPairs
from pipit_model.checkpoint.parts import refuse_unused
from pipit_model.checkpoint.source import (
    CONFIG_FILE,
    MODULES_FILE,
    fetch_text_files,
    fetch_tokenizer,
    has_tokenizer,
    is_adapter,
)
from pipit_model.checkpoint.summaries import format_bytes, format_parts, format_table
from pipit_model.checkpoint.tensors import AnyTensors, TensorIndex, weight_files
from pipit_model.decoders.families import (
    gemma3,
    gemma4,
    gpt2,
    gpt_neox,
    granite,
    homemade_gpt,
    llama,
    phi3,
    qwen,
    qwen3_5,
    smollm3,
)
from pipit_model.decoders.layout import DecoderLayout
from pipit_model.decoders.nested import NESTED, text_config
from pipit_model.decoders.roles import find_roles, value_ranges
from pipit_model.decoders.spec import DecoderSpec
from pipit_model.kernels.formats import FLOAT32, WeightFormat, suited_formats

Family = Callable[[Config, TensorIndex], tuple[DecoderSpec, DecoderLayout]]
FAMILIES: dict[str, Family] = {
    "gemma3_text": gemma3.describe,
    "gemma4_text": gemma4.describe,
    "gpt2": gpt2.describe,
    "gpt_neox": gpt_neox.describe,
    "granite": granite.describe,
    "granitemoe": granite.describe_experts,
    "granitemoehybrid": granite.describe_granite4,
    "llama": llama.describe,
    "mistral": llama.describe_mistral,
    "phi3": phi3.describe,
    "qwen2": qwen.describe_qwen2,
    "qwen3": qwen.describe_qwen3,
    "qwen3_moe": qwen.describe_qwen3_experts,
    "qwen3_5_text": qwen3_5.describe,
    "qwen3_vl_text": qwen.describe_qwen3_vl,
    "smollm3": smollm3.describe,
}

_GENERATION_FILE = "generation_config.json"
_TEXT_ARCHITECTURE = re.compile(r"(LMHead|DoubleHeads|GPT2|Llama|Qwen\d)Model$|ForCausalLM$")
_BODY_ARCHITECTURE = re.compile(r"(?<!LMHead)Model$")


@dataclass(frozen=True)
class DecoderCheckpoint:
    tokenizer_folder: Path
    spec: DecoderSpec
    layout: DecoderLayout
    eos_token_ids: frozenset[int]
    files: tuple[Path, ...]  # every file that the logits depend on
    # An adapter that was not merged into `layout`, and `files` without that adapter's.
    pairs: LowRankPairs | None
    base_files: tuple[Path, ...]
    generation: Config  # its publisher's settings for sampling; empty if there are none
    is_homemade: bool = False

    @staticmethod
    def recognises(folder: Path) -> bool:
        """Whatever no other kind does, so that the refusal lists the families."""
        return True

    @staticmethod
    def screen(folder: Path) -> None:
        if not Adapter.find(folder):
            config = text_config(Config.read(folder / CONFIG_FILE))
            _choose_family(config)(config, AnyTensors(config))

    @staticmethod
    def fetch_side_files(snapshot: Snapshot, essential: bool) -> None:
        if essential and is_adapter(snapshot.folder):  # or the base's tokenizer would be used
            fetch_tokenizer(snapshot)
        try:
            snapshot.fetch(MODULES_FILE)  # with it, this would be an embedding model
        except HubDown:
            # Few caches note its absence, so a model that seems to generate gets only a warning.
            if not (essential and _seems_to_generate(snapshot)):
                raise
        if not essential:
            fetch_text_files(snapshot)

    @classmethod
    def open(cls, folder: Path, other_base: str | None = None) -> "DecoderCheckpoint":
        """`folder` holds a model, or a LoRA adapter of the base that it names or of another."""
        adapter = Adapter.find(folder, other_base)
        base = adapter.locate_base(lambda _: cls) if adapter else folder
        config = Config.read(base / CONFIG_FILE, optional=True)
        if not (config.get("model_type") or homemade_gpt.recognises(config)):
            problem = "does not give the model's sizes" if config.path.exists() else "is missing"
            homemade_gpt.explain_config(TensorIndex.read(base), problem)
        config = text_config(Config.read(base / CONFIG_FILE))
        describe = _choose_family(config)
        index, files = TensorIndex.read(base), (config.path, *weight_files(base))
        base_files, pairs = files, None
        if adapter:
            files = (*files, adapter.config.path, adapter.weights)
            merged_config, merged = adapter.apply(config, index)
            if (pairs := LowRankPairs.between(index, merged)) is None:
                config, index, base_files = merged_config, merged, files
        spec, layout = describe(config, index)
        refuse_unused(index, layout.parts(), "lm_head.bias", spare=layout.spare)
        generation = Config.read(base / _GENERATION_FILE, optional=True)
        eos = frozenset(config.token_ids("eos_token_id") + generation.token_ids("eos_token_id"))
        tokenizer_folder = folder if has_tokenizer(folder) else base
        if adapter and (folder / _GENERATION_FILE).exists():
            generation = Config.read(folder / _GENERATION_FILE)
        found = tokenizer_folder, spec, layout, eos, files, pairs, base_files, generation
        return cls(*found, is_homemade=homemade_gpt.recognises(config))

    def locate_tokenizer(self) -> Path:
        """Apart from `open`, since it may download one, and --tokenizer makes that needless."""
        if self.is_homemade and not has_tokenizer(self.tokenizer_folder):
            return homemade_gpt.usual_tokenizer(self.tokenizer_folder, self.spec.vocab_size)
        return self.tokenizer_folder

    @property
    def parameters(self) -> int:
        return sum(part.parameters for _, part in self.layout.parts())

    @property
    def formats(self) -> dict[str, WeightFormat]:
        return suited_formats(value_ranges(self.spec, self.layout))

    def weight_bytes(self, weights: WeightFormat) -> int:
        total = weights.bytes_for(self.parameters)
        for part, role in find_roles(self.spec, self.layout).items():
            outputs, inputs = part.shape
            for held, rows in weights.split(range(outputs), role):
                total += held.bytes_for(len(rows) * inputs) - weights.bytes_for(len(rows) * inputs)
        return total + weights.extra_head_bytes(*self.layout.tokens.shape)

    def summary(self) -> list[str]:
        spec, attention = self.spec, self.spec.attentions[0]
        memory = [["dtype", "weights", "KV bytes per token"]] + [
            [
                dtype,
                format_bytes(self.weight_bytes(each)),
                f"{spec.kv_bytes_per_token(each.kv_bytes):,}",
            ]
            for dtype, each in self.formats.items()
        ]
        recurrent = f"recurrent state: {format_bytes(spec.recurrent_bytes)} for each sequence"
        return [
            f"decoder of {len(spec.layers)} layers, width {spec.width}, {attention.heads} heads "
            f"({attention.kv_heads} for KV), context {spec.context_length:,}"
            + ("" if self.layout.head else "; the token table is also the head"),
            *([self.pairs.summary()] if self.pairs else []),
            *format_parts(self.layout.parts()),
            *format_table(memory),
            *([recurrent] if spec.recurrent_bytes else []),
            *self._window_note(),
        ]

    def _window_note(self) -> list[str]:
        spec = self.spec
        if not spec.window or spec.window >= spec.context_length:
            return []
        size = partial(spec.kv_bytes_per_token, FLOAT32.kv_bytes)
        share = size(only_in_windows=True) / size()
        return [
            "",
            f"{share:.0%} of the KV bytes are kept only for the last {spec.window:,} tokens",
        ]


def _seems_to_generate(snapshot: Snapshot) -> bool:
    """Whether it was saved with its head, and put in the cache by a program that generates."""
    folder = snapshot.folder
    if adapter := Adapter.find(folder):
        return bool(adapter.config.get("task_type") != "FEATURE_EXTRACTION")
    try:
        snapshot.offers(_GENERATION_FILE)  # no other program asks for it
    except HubDown:
        return False
    is_body = _BODY_ARCHITECTURE.search(Config.read(folder / CONFIG_FILE).architecture)
    return not is_body and "embed_tokens.weight" not in TensorIndex.read(folder)


def _choose_family(config: Config) -> Family:
    if homemade_gpt.recognises(config):
        return homemade_gpt.describe
    nested = {outer: FAMILIES[inner] for outer, inner in NESTED.items()}  # for the refusal to list
    describe = config.choice("model_type", FAMILIES | nested)
    if not _TEXT_ARCHITECTURE.search(config.architecture or "ForCausalLM"):
        raise config.error("architectures", "a model that generates text")
    config.refuse("quantization_config")
    return describe
