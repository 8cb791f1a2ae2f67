"""Lays a PEFT LoRA adapter over its base model's tensors, to be merged as each one is read."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from pipit_model.checkpoint.config import Config
from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.checkpoint.source import ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE, locate
from pipit_model.checkpoint.tensors import StoredTensor, TensorIndex, read_header

if TYPE_CHECKING:
    from torch import Tensor

_NOT_IMPLEMENTED = (
    *("use_dora", "use_qalora", "lora_bias", "layer_replication", "trainable_token_indices"),
    *("target_parameters", "alora_invocation_tokens", "arrow_config", "use_bdlora"),
)
# These starts change the base weights, which the adapter alone does not record.
_CHANGES_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")
_HEAD = "lm_head.weight"


@dataclass(frozen=True)
class MergedTensor(StoredTensor):
    down: StoredTensor  # [rank, in]
    up: StoredTensor  # [out, rank]
    scale: float
    transposed: bool  # the base is [in, out]
    base: StoredTensor

    def read(self) -> "Tensor":
        # In float64, so that torch's order of summation cannot show in the rounded weights.
        change = self.up.read().double() @ self.down.read().double() * self.scale
        return (change.T if self.transposed else change).add_(self.base.read()).float()

    def digest(self) -> bytes:
        return self.base.digest() + self.down.digest() + self.up.digest()


@dataclass(frozen=True)
class Adapter:
    config: Config
    weights: Path

    @classmethod
    def find(cls, folder: Path) -> "Adapter | None":
        if not (folder / ADAPTER_CONFIG_FILE).exists():
            return None
        config = Config.read(folder / ADAPTER_CONFIG_FILE)
        config.choice("peft_type", {"LORA": None})
        for key in _NOT_IMPLEMENTED:
            config.refuse(key)
        if str(config.get("init_lora_weights")).lower().startswith(_CHANGES_BASE):
            raise config.error("init_lora_weights", "one that leaves the base model unchanged")
        return cls(config, folder / ADAPTER_WEIGHTS_FILE)

    def locate_base(self, *, refresh: bool = False) -> Path:
        base, revision = self.config.get("base_model_name_or_path"), self.config.get("revision")
        if not isinstance(base, str) or not base:
            raise self.config.error("base_model_name_or_path", "the base model's hub id or folder")
        try:
            return locate(f"{base}@{revision}" if revision else base, refresh=refresh)
        except CheckpointError as error:
            raise CheckpointError(f"the base model of {self.config.path}: {error}") from None

    def apply(self, index: TensorIndex) -> TensorIndex:
        tensors = dict(index.tensors)
        tokens = next((n for n in tensors if n.endswith(("wte.weight", "embed_tokens.weight"))), "")
        own = {n.removeprefix("base_model.model."): t for n, t in read_header(self.weights).items()}
        # Adapting one use of a tied matrix leaves the other as it was.
        touched = ("lm_head.", "wte.", "embed_tokens.")
        if tokens and any(part in name for name in own for part in touched):
            tensors.setdefault(_HEAD, tensors[tokens])

        factors: dict[str, dict[str, StoredTensor]] = {}
        for name, tensor in own.items():
            if found := _FACTOR.fullmatch(name):
                factors.setdefault(found[1], {})[found[2] or found[3]] = tensor
            else:  # a module that was trained whole
                tensors[self._base_name(name.replace(".base_layer", ""), tensors)] = tensor
        for module, pair in factors.items():
            name = self._base_name(f"{module}.weight", tensors)
            tensors[name] = self._merged(module, tensors[name], pair)
        return replace(index, tensors=tensors)

    def _base_name(self, name: str, tensors: dict[str, StoredTensor]) -> str:
        for candidate in (name, name.partition(".")[2], f"transformer.{name}", f"model.{name}"):
            if candidate in tensors:
                return candidate
        raise CheckpointError(f"{self.weights} adapts `{name}`, which its base model lacks")

    def _merged(
        self, module: str, base: StoredTensor, pair: dict[str, StoredTensor]
    ) -> MergedTensor:
        if pair.keys() != {"A", "B"}:
            raise CheckpointError(f"{self.weights} has only one of the two factors of `{module}`")
        down, up = pair["A"], pair["B"]
        transposed = "embedding" in down.name or module.endswith(("c_attn", "c_proj", "c_fc"))
        shape = base.shape[::-1] if transposed else base.shape  # [out, in]
        rank = down.shape[0] if down.shape else 0
        if not rank or (up.shape, down.shape) != ((*shape[:1], rank), (rank, *shape[1:])):
            raise CheckpointError(
                f"{self.weights}: the factors of `{module}`, {list(up.shape)} and "
                f"{list(down.shape)}, do not fit the base model's {list(shape)}"
            )
        scale = self._alpha(module) / rank ** (0.5 if self.config.flag("use_rslora", False) else 1)
        stored = (base.name, base.path, base.dtype, base.shape)
        return MergedTensor(*stored, down, up, scale, transposed, base)

    def _alpha(self, module: str) -> float:
        patterns = self.config.section("alpha_pattern")
        try:
            for pattern in patterns.values:
                if re.fullmatch(rf"(.*\.)?({pattern})", module):
                    return patterns.positive(pattern)
        except re.error:
            raise self.config.error("alpha_pattern", "keyed by regular expressions") from None
        return self.config.positive("lora_alpha", 8)
