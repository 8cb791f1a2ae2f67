"""Reads what sentence-transformers keeps beside a model: its chain of modules, and its prompts."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import get_args

from pipit_model.checkpoint.config import Config, read_bytes
from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.checkpoint.hub import Snapshot
from pipit_model.checkpoint.parts import PartFinder
from pipit_model.checkpoint.source import CONFIG_FILE, MODULES_FILE
from pipit_model.checkpoint.tensors import WEIGHTS_FILE, TensorIndex, is_file_name
from pipit_model.decoders.layout import DecoderLayout
from pipit_model.decoders.spec import DecoderSpec
from pipit_model.encoders.layout import (
    Dense,
    HeadLayout,
    LayerNormStep,
    LogitScore,
    Normalize,
    PoolingMode,
    Step,
)
from pipit_model.kernels.definitions import Activation

_BODY_FILE, _PROMPTS_FILE = "sentence_bert_config.json", "config_sentence_transformers.json"
_FILES_OF_MODULES = {
    "Transformer": (),
    "Pooling": (CONFIG_FILE,),
    "Dense": (CONFIG_FILE, WEIGHTS_FILE),
    "LayerNorm": (CONFIG_FILE, WEIGHTS_FILE),
    "Normalize": (),
    "Dropout": (),
    "LogitScore": (CONFIG_FILE,),
}
_OLD_FLAGS: dict[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS: dict[str, Activation | None] = {
    "Identity": None,
    "Tanh": "tanh",
    "ReLU": "relu",
    "GELU": "gelu",
    "SiLU": "silu",
}
_UNSUPPORTED = (
    *("model_args", "config_args", "tokenizer_args", "processing_kwargs"),
    *("query_length", "document_length", "query_expansion"),
)
_TASKS = ("feature-extraction", "sequence-classification")
_VECTOR, _SCORES = "sentence_embedding", "scores"


@dataclass(frozen=True)
class Chain:
    body_folder: Path
    modules: tuple[tuple[str, Path], ...] = ()  # those after the body: each one's class and folder
    files: tuple[Path, ...] = ()
    max_tokens: int | None = None
    lowers_text: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    dimensions: int | None = None  # vectors are cut to this size unless a request gives one
    reads_messages: bool = False  # a pair goes through the chat template

    @classmethod
    def read(cls, folder: Path) -> "Chain":
        """A folder that sentence-transformers did not write has an empty chain."""
        if not (folder / MODULES_FILE).exists():
            return cls(folder)
        (_, body_folder), *modules = _read_modules(folder)
        body = Config.read(body_folder / _BODY_FILE, optional=True)
        body.refuse(*_UNSUPPORTED)
        body.one_of(
            "transformer_task",
            ["text-generation"] if _scores_logits(modules) else _TASKS,
            _TASKS[0],
        )
        whole = Config.read(folder / _PROMPTS_FILE, optional=True)
        whole.one_of("model_type", ["SentenceTransformer", "CrossEncoder"], "SentenceTransformer")
        inputs = body.section("modality_config").values.keys()
        reads_messages = "message" in inputs and whole.get("model_type") == "CrossEncoder"
        if inputs - ({"text", "message"} if reads_messages else {"text"}):
            raise body.error("modality_config", "text alone, or also messages for a CrossEncoder")
        if reads_messages:
            body.refuse("do_lower_case")
        prompts = {name: text or "" for name, text in whole.section("prompts").values.items()}
        if not all(isinstance(text, str) for text in prompts.values()):
            raise whole.error("prompts", "a text for each name")
        has_default = whole.get("default_prompt_name") is not None
        return cls(
            body_folder,
            tuple(modules),
            tuple(filter(Path.exists, (folder / MODULES_FILE, *_listed_files(folder)))),
            body.optional_size("max_seq_length"),
            body.flag("do_lower_case", False),
            prompts,
            whole.choice("default_prompt_name", prompts) if has_default else "",
            whole.optional_size("truncate_dim"),
            reads_messages,
        )

    @property
    def pools_the_prompt(self) -> bool:
        return not self.modules or self._config(0).flag("include_prompt", True)

    @property
    def scores_logits(self) -> bool:
        return _scores_logits(self.modules)

    @property
    def gives_scores(self) -> bool:
        """A reranker's last module writes scores in place of a vector."""
        output = self._config(-1).get("module_output_name") if self.modules else None
        return self.scores_logits or output == _SCORES

    def logit_head(self, spec: DecoderSpec, layout: DecoderLayout) -> HeadLayout:
        config, matrix = self._config(0), layout.head or layout.tokens
        config.one_of("module_input_name", ["causal_logits"], "causal_logits")
        keys = ["true_token_id"] + ["false_token_id"] * (config.get("false_token_id") is not None)
        rows = []
        for key in keys:
            if type(token := config.get(key)) is not int or not 0 <= token < spec.vocab_size:
                raise config.error(key, f"a token id below {spec.vocab_size}")
            rows.append(replace(matrix, rows=range(token, token + 1)))
        score = LogitScore(tuple(rows), spec.logit_scale, spec.logit_cap)
        return HeadLayout(("lasttoken",), (score,))

    def head(self, width: int) -> HeadLayout:
        head = HeadLayout(_pooling_modes(self._config(0)))
        for at, (kind, folder) in enumerate(self.modules[1:], 1):
            config, is_last = self._config(at), at == len(self.modules) - 1
            config.one_of("module_input_name", [_VECTOR], _VECTOR)
            config.one_of("module_output_name", [_VECTOR, *[_SCORES] * is_last], _VECTOR)
            if step := _read_step(kind, folder, head.outputs(width)):
                head = HeadLayout(head.pooling, (*head.steps, step))
        return head

    def _config(self, at: int) -> Config:
        kind, folder = self.modules[at]
        return Config.read(folder / CONFIG_FILE, optional=not _FILES_OF_MODULES[kind])


def fetch_chain(snapshot: Snapshot) -> None:
    if snapshot.fetch(MODULES_FILE):
        for path in _listed_files(snapshot.folder):
            snapshot.fetch(path.relative_to(snapshot.folder).as_posix())


def _listed_files(folder: Path) -> list[Path]:
    modules = _read_modules(folder)
    paths = [path / name for kind, path in modules for name in _FILES_OF_MODULES[kind]]
    return [modules[0][1] / _BODY_FILE, folder / _PROMPTS_FILE, *paths]


def _read_modules(folder: Path) -> list[tuple[str, Path]]:
    """Each module's class, such as Pooling, and its folder."""
    path, modules = folder / MODULES_FILE, []
    try:
        listed = [(str(entry["type"]), entry["path"]) for entry in json.loads(read_bytes(path))]
    except (ValueError, RecursionError, LookupError, TypeError) as error:
        raise CheckpointError(
            f"{path} must list modules, each with a `type` and a `path`: {error!r:.80}"
        ) from None
    for full_name, name in listed:
        if not is_file_name(name) or name == "..":
            raise CheckpointError(f"{path}: each `path` must name a folder beside this file")
        kind = full_name.rpartition(".")[2]
        if not full_name.startswith("sentence_transformers.") or kind not in _FILES_OF_MODULES:
            raise CheckpointError(
                f"{path} has the module {full_name!r:.120}; Pipit implements "
                f"sentence-transformers' {', '.join(_FILES_OF_MODULES)}"
            )
        modules.append((kind, folder / name))
    kinds, start = [kind for kind, _ in modules], ["Transformer", "Pooling"]
    is_pooled = kinds[:2] == start and not {*start, "LogitScore"} & set(kinds[2:])
    if not (is_pooled or kinds in (["Transformer"], ["Transformer", "LogitScore"])):
        raise CheckpointError(
            f"{path} must begin with its one Transformer, and then have one Pooling, or a "
            "LogitScore alone"
        )
    return modules


def _scores_logits(modules: Sequence[tuple[str, Path]]) -> bool:
    return any(kind == "LogitScore" for kind, _ in modules)


def _pooling_modes(config: Config) -> tuple[PoolingMode, ...]:
    if (given := config.get("pooling_mode")) is None:
        flagged = [mode for flag, mode in _OLD_FLAGS.items() if config.flag(flag, False)]
        return tuple(flagged) or ("mean",)
    modes = given if isinstance(given, list) else [given]
    if not modes or any(mode not in get_args(PoolingMode) for mode in modes):
        raise config.error("pooling_mode", f"one or more of {', '.join(get_args(PoolingMode))}")
    return tuple(modes)


def _read_step(kind: str, folder: Path, inputs: int) -> Step | None:
    if kind in ("Normalize", "Dropout"):
        return Normalize() if kind == "Normalize" else None
    config, find = Config.read(folder / CONFIG_FILE), PartFinder(TensorIndex.read(folder))
    if kind == "LayerNorm":
        return LayerNormStep(find.norm("norm", inputs), 1e-5)
    name = str(config.get("activation_function", "torch.nn.Tanh"))
    if not name.startswith("torch.") or name.rpartition(".")[2] not in _ACTIVATIONS:
        raise config.error("activation_function", f"one of torch's {', '.join(_ACTIVATIONS)}")
    outputs, adds_input = config.size("out_features"), config.flag("use_residual", False)
    has_shortcut = adds_input and outputs != inputs
    return Dense(
        find.matrix("linear", outputs, inputs, bias=config.flag("bias", True)),
        _ACTIVATIONS[name.rpartition(".")[2]],
        adds_input,
        find.matrix("residual", outputs, inputs, bias=False) if has_shortcut else None,
    )
