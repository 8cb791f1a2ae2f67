"""Lays a PEFT LoRA adapter over its base model's tensors."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from pipit_model.checkpoint.config import Config
from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.checkpoint.source import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_WEIGHTS_FILE,
    CONFIG_FILE,
    KindOf,
    is_adapter,
    locate,
)
from pipit_model.checkpoint.tensors import (
    NOT_FOR_TEXT,
    StoredTensor,
    TensorIndex,
    read_header,
    usual_name,
)
from pipit_model.kernels.arrays import HostArray

_NOT_IMPLEMENTED = (
    *("use_dora", "use_qalora", "lora_bias", "layer_replication", "trainable_token_indices"),
    *("target_parameters", "alora_invocation_tokens", "arrow_config", "use_bdlora"),
    "kasa_config",
)
# Other starts, such as PiSSA, change the base weights, which the adapter alone does not record.
_LEAVES_BASE_ALONE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")
_IN_A_TABLE = re.compile(r"\b(lm_head|wte|embed_tokens|embed_in)\.")
# Beside a resized table that it trained whole, PEFT saves these two as well.
_SPARE_COPY = re.compile(r"\.(original_module|modules_to_save)\.")
_WRAPPER = "base_model.model."
_HEAD = "lm_head.weight"
_BODIES = (
    *("transformer.", "model.", "gpt_neox."),
    *("bert.", "distilbert.", "roberta.", "mpnet.", "nomic_bert.", "vit."),
)
# A base that was saved without a classifier lacks these, so an adapter brings them whole.
_IN_A_CLASSIFIER = re.compile(r"(pre_classifier|classifier|score|head|(\w+\.)?pooler)\.")
# An adapter has the names of the modules in memory, where some families' files have older ones.
_STORED_SPELLINGS = (
    {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"},
    {  # ViT
        "layers.": "encoder.layer.",
        "q_proj": "attention.query",
        "k_proj": "attention.key",
        "v_proj": "attention.value",
        "o_proj": "output.dense",
        "mlp.fc1": "intermediate.dense",
        "mlp.fc2": "output.dense",
    },
    {  # nomic-embed-text, whose query, key and value are the thirds of one matrix
        "layers.": "encoder.layers.",
        **{f"self_attn.{third}_proj": "attn.Wqkv" for third in "qkv"},
        "self_attn.o_proj": "attn.out_proj",
        "up_proj": "fc11",
        "gate_proj": "fc12",
        "down_proj": "fc2",
    },
)


@dataclass(frozen=True)
class MergedTensor(StoredTensor):
    down: StoredTensor  # [rank, in]
    up: StoredTensor  # [out, rank]
    scale: float
    transposed: bool  # the base is [in, out]
    base: StoredTensor
    first_output: int = 0  # where the change begins, if it is to only some of the outputs

    def read(self) -> HostArray:
        # In float64, so that the order of summation cannot show in the rounded weights.
        up, down, merged = (x.read().astype(np.float64) for x in (self.up, self.down, self.base))
        change = up @ down * self.scale
        by_output = merged.T if self.transposed else merged
        by_output[self.first_output : self.first_output + len(change)] += change
        return merged.astype(np.float32)

    def digest(self) -> bytes:
        return self.base.digest() + self.down.digest() + self.up.digest()


@dataclass(frozen=True)
class Adapter:
    config: Config
    weights: Path

    @classmethod
    def find(cls, folder: Path, base: str | None = None) -> "Adapter | None":
        """`base` is a model to take in place of the one that the adapter's config names."""
        if not is_adapter(folder):
            return None
        config = Config.read(folder / ADAPTER_CONFIG_FILE)
        if base:
            named = {"base_model_name_or_path": base, "revision": None}
            config = replace(config, values={**config.values, **named})
        config.choice("peft_type", {"LORA": None})
        config.refuse(*_NOT_IMPLEMENTED)
        if str(config.get("init_lora_weights", True)).lower() not in _LEAVES_BASE_ALONE:
            known = ", ".join(_LEAVES_BASE_ALONE)
            raise config.error("init_lora_weights", f"one that leaves the base unchanged: {known}")
        return cls(config, folder / ADAPTER_WEIGHTS_FILE)

    @property
    def files(self) -> tuple[Path, ...]:
        """With any config.json beside it, which may name a classifier's labels."""
        paths = self.config.path, self.weights, self.weights.with_name(CONFIG_FILE)
        return tuple(filter(Path.exists, paths))

    def locate_base(self, kind_of: KindOf, *, refresh: bool = False) -> Path:
        base, revision = self.config.get("base_model_name_or_path"), self.config.get("revision")
        try:
            if not isinstance(base, str) or not base:
                raise self.config.error("base_model_name_or_path", "a hub id or a folder")
            folder = locate(f"{base}@{revision}" if revision else base, kind_of, refresh=refresh)
            Config.read(folder / CONFIG_FILE, optional=True).refuse("quantization_config")
        except CheckpointError as error:
            raise CheckpointError(
                f"the base model of {self.config.path}: {error}. If it has moved or is quantised, "
                "name the original model with --base MODEL"
            ) from None
        return folder

    def apply(self, config: Config, index: TensorIndex) -> tuple[Config, TensorIndex]:
        """The base model's config and tensors, as the adapter changes them."""
        tensors = dict(index.tensors)
        saved = {
            usual_name(name.removeprefix(_WRAPPER)): tensor
            for name, tensor in read_header(self.weights).items()
            if not _SPARE_COPY.search(name) and not NOT_FOR_TEXT.match(name.removeprefix(_WRAPPER))
        }
        tables = {name: tensor for name, tensor in saved.items() if _IN_A_TABLE.search(name)}
        tokens = _untie(tensors, tables) if tables else None

        factors: dict[str, dict[str, StoredTensor]] = {}
        for name, tensor in saved.items():
            if found := _FACTOR.fullmatch(name):
                factors.setdefault(found[1], {})[found[2] or found[3]] = tensor
            else:  # a module that was trained whole
                tensors[self._base_name(name.replace(".base_layer", ""), tensors, True)] = tensor
        for module, pair in factors.items():
            name = self._base_name(f"{module}.weight", tensors)
            tensors[name] = self._merged(module, tensors[name], pair)
        if tokens and tokens in tensors:
            config = self._resized(config, tensors[tokens], tensors[_HEAD])
        return config, replace(index, tensors=tensors)

    def _resized(self, config: Config, tokens: StoredTensor, head: StoredTensor) -> Config:
        """Tokens that were added for training show only in the size of the saved tables."""
        if tokens.shape != head.shape or not tokens.shape:
            raise CheckpointError(
                f"{self.weights} leaves the token table {list(tokens.shape)} and the head "
                f"{list(head.shape)}: it must hold both if tokens were added, as with PEFT's "
                "`modules_to_save`"
            )
        if self.weights not in (tokens.path, head.path):
            return config
        return replace(config, values={**config.values, "vocab_size": tokens.shape[0]})

    def _base_name(
        self, name: str, tensors: dict[str, StoredTensor], is_whole: bool = False
    ) -> str:
        for spellings in ({}, *_STORED_SPELLINGS):
            spelled = name
            for usual, stored in spellings.items():
                spelled = spelled.replace(usual, stored)
            prefixed = (body + spelled for body in _BODIES)
            for candidate in (spelled, spelled.partition(".")[2], *prefixed):
                if candidate in tensors:
                    return candidate
        if (
            is_whole
            and _IN_A_CLASSIFIER.match(name)
            and self.config.get("task_type") != "CAUSAL_LM"
        ):
            return name
        raise CheckpointError(f"{self.weights} adapts `{name}`, which its base model lacks")

    def _merged(
        self, module: str, base: StoredTensor, pair: dict[str, StoredTensor]
    ) -> MergedTensor:
        if pair.keys() != {"A", "B"}:
            raise CheckpointError(f"{self.weights} has only one of the two factors of `{module}`")
        down, up = pair["A"], pair["B"]
        transposed = "embedding" in down.name or module.endswith(("c_attn", "c_proj", "c_fc"))
        shape = base.shape[::-1] if transposed else base.shape  # [out, in]
        rank, first = down.shape[0] if down.shape else 0, 0
        if base.name.endswith("Wqkv.weight") and module.endswith("_proj"):
            shape = (shape[0] // 3, *shape[1:])
            first = "qkv".index(module.removesuffix("_proj")[-1]) * shape[0]
        if not rank or (up.shape, down.shape) != ((*shape[:1], rank), (rank, *shape[1:])):
            raise CheckpointError(
                f"{self.weights}: the factors of `{module}`, {list(up.shape)} and "
                f"{list(down.shape)}, do not fit the base model's {list(shape)}"
            )
        alpha = self._alpha(down.name.removeprefix(_WRAPPER).rpartition(".lora_")[0])
        scale = alpha / rank ** (0.5 if self.config.flag("use_rslora", False) else 1)
        stored = (base.name, base.path, base.dtype, base.shape)
        return MergedTensor(*stored, down, up, scale, transposed, base, first)

    def _alpha(self, module: str) -> float:
        patterns = self.config.section("alpha_pattern")
        try:
            for pattern in patterns.values:
                if re.fullmatch(rf"(.*\.)?({pattern})", module):
                    return patterns.positive(pattern)
        except re.error:
            raise self.config.error("alpha_pattern", "keyed by regular expressions") from None
        return self.config.positive("lora_alpha", 8)


def _untie(tensors: dict[str, StoredTensor], adapted: dict[str, StoredTensor]) -> str:
    """Give a tied matrix both its names, since adapting one use leaves the other as it was.

    Returns the name of the token table.
    """
    usual = "transformer.wte" if "transformer.ln_f.weight" in tensors else "model.embed_tokens"
    stored = (name for name in tensors if _IN_A_TABLE.search(name) and "lm_head" not in name)
    tokens = next(stored, f"{usual}.weight")
    copies = [tensors[name] for name in (tokens, _HEAD) if name in tensors]
    if len(copies) == 1 or (copies and copies[0].holds_same_values(copies[1])):
        # Under an adapted table PEFT saves the matrix itself, which may have been resized.
        saved = (tensor for name, tensor in adapted.items() if name.endswith(".base_layer.weight"))
        tensors[tokens] = tensors[_HEAD] = next(saved, copies[0])
    return tokens
