"""Opens the folder of an embedding model, a reranker or a text classifier, and checks all of it."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pipit_model.checkpoint.config import Config
from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.checkpoint.labels import PROVENANCE_KEY, peek_config, read_labels
from pipit_model.checkpoint.parts import PartFinder, Parts, named_parts, refuse_unused
from pipit_model.checkpoint.source import (
    CONFIG_FILE,
    MODULES_FILE,
    fetch_token_lists,
    fetch_tokenizer,
    is_adapter,
)
from pipit_model.checkpoint.summaries import format_memory, format_parts, format_some
from pipit_model.checkpoint.tensors import AnyTensors, TensorIndex, weight_files
from pipit_model.decoders import checkpoint as decoders
from pipit_model.decoders.layout import DecoderLayout
from pipit_model.decoders.spec import DecoderSpec
from pipit_model.encoders.chain import Chain, fetch_chain
from pipit_model.encoders.families import bert, modernbert
from pipit_model.encoders.layout import Dense, EncoderLayout, HeadLayout

if TYPE_CHECKING:
    from pipit_model.checkpoint.hub import Snapshot

ScoreFunction = Literal["softmax", "sigmoid", "none"]

FAMILIES = dict.fromkeys(bert.NAMES, bert) | {"modernbert": modernbert}

_CLASSIFIES = "ForSequenceClassification"
_HAS_ONLY_STATES = re.compile(r"(^|Model|ForMaskedLM|ForPreTraining|ForCausalLM)$")
_ANY_ENCODER = re.compile(r"For(MaskedLM|PreTraining|(Sequence|Token)Classification|Question\w+)$")
_PROBLEMS: dict[str, ScoreFunction] = {
    "single_label_classification": "softmax",
    "multi_label_classification": "sigmoid",
    "regression": "none",
}


@dataclass(frozen=True)
class DecoderBody:
    """A decoder whose states are pooled, in place of an encoder."""

    spec: DecoderSpec
    layout: DecoderLayout

    @property
    def width(self) -> int:
        return self.spec.width

    @property
    def context_length(self) -> int:
        return self.spec.context_length


@dataclass(frozen=True)
class EncoderCheckpoint:
    chain: Chain
    body: EncoderLayout | DecoderBody
    head: HeadLayout
    labels: tuple[str, ...] = ()  # one for each output; an embedding model has none
    score_function: ScoreFunction = "none"
    padding_id: int | None = None  # a decoder's classifier reads the last token that is not this
    text_column: str | None = None  # of the table that Pipit trained it on
    files: tuple[Path, ...] = ()  # every file that the answers depend on

    @staticmethod
    def recognises(folder: Path) -> bool:
        config = peek_config(folder)
        return not is_adapter(folder) and (
            (folder / MODULES_FILE).exists()
            or str(config.get("model_type")) in FAMILIES
            or _ANY_ENCODER.search(config.architecture) is not None
        )

    @staticmethod
    def screen(folder: Path) -> None:
        config = Config.read(folder / CONFIG_FILE)
        _check_architecture(config, is_chained=(folder / MODULES_FILE).exists())
        _describe_body(config, AnyTensors(config))

    @staticmethod
    def fetch_side_files(snapshot: "Snapshot", essential: bool) -> None:
        if essential:
            fetch_chain(snapshot)
            snapshot.fetch("tokenizer_config.json")  # which says whether text is lowered
            Chain.read(snapshot.folder)  # to refuse it before the weights come
        else:
            fetch_tokenizer(snapshot, or_word_pieces=True)
            fetch_token_lists(snapshot)

    @classmethod
    def open(cls, folder: Path) -> "EncoderCheckpoint":
        chain = Chain.read(folder)
        config = Config.read(chain.body_folder / CONFIG_FILE)
        _check_architecture(config, is_chained=bool(chain.modules))
        index = TensorIndex.read(chain.body_folder)
        body = _describe_body(config, index)
        if chain.files and not (chain.modules or config.architecture.endswith(_CLASSIFIES)):
            raise CheckpointError(f"{folder / MODULES_FILE} has no Pooling, so it gives no vector")
        found = cls(chain, body, chain.head(body.width) if chain.modules else HeadLayout(("mean",)))
        if chain.gives_scores:
            found = _with_chained_labels(found, config)
        elif config.architecture.endswith(_CLASSIFIES) and not chain.modules:
            found = _with_stored_head(_with_labels(found, config), config, index)
        refuse_unused(index, found.parts())
        return replace(found, files=(config.path, *chain.files, *weight_files(chain.body_folder)))

    def parts(self) -> Parts:
        yield from named_parts(
            self.body.layout if isinstance(self.body, DecoderBody) else self.body
        )
        yield from named_parts(self.head.steps, "head.")

    @property
    def parameters(self) -> int:
        return sum(part.parameters for _, part in self.parts())

    @cached_property
    def outputs(self) -> int:
        return self.head.outputs(self.body.width)

    @property
    def kind(self) -> Literal["embedding", "reranker", "text-classifier"]:
        return "text-classifier" if self.labels[1:] else "reranker" if self.labels else "embedding"

    @property
    def vocab_size(self) -> int:
        body = self.body
        return body.spec.vocab_size if isinstance(body, DecoderBody) else body.tokens.shape[0]

    @property
    def token_types(self) -> int:
        table = None if isinstance(self.body, DecoderBody) else self.body.token_types
        return table.shape[0] if table else 1

    def summary(self) -> list[str]:
        steps = [type(step).__name__ for step in self.head.steps]
        scores = f"{self.score_function} of {format_some(self.labels)}"
        return [
            f"{self.kind} model of width {self.body.width}, "
            f"context {self.chain.max_tokens or self.body.context_length:,}",
            f"chain: {', '.join([' + '.join(self.head.pooling) + ' pooling', *steps])}",
            f"output: {scores if self.labels else f'{self.outputs} dimensions'}",
            *([f"prompts: {', '.join(self.chain.prompts)}"] if self.chain.prompts else []),
            *format_parts(self.parts()),
            *format_memory(self.parameters),
        ]


def _check_architecture(config: Config, *, is_chained: bool) -> None:
    config.one_of("model_type", (*FAMILIES, *decoders.FAMILIES))
    name = config.architecture
    if not (is_chained or name.endswith(_CLASSIFIES) or _HAS_ONLY_STATES.search(name)):
        raise config.error("architectures", f"a plain encoder, or one {_CLASSIFIES}")


def _describe_body(config: Config, index: TensorIndex) -> EncoderLayout | DecoderBody:
    for key in ("quantization_config", "pruned_heads", "add_cross_attention", "auto_map"):
        config.refuse(key)
    if family := FAMILIES.get(config.get("model_type")):
        config.refuse("is_decoder")
        layout: EncoderLayout = family.describe(config, index)
        return layout
    config.refuse("use_bidirectional_attention")
    if not config.flag("is_causal", True):
        raise config.error("is_causal", "true, since a decoder's tokens see only those before them")
    headless = Config(config.path, {**config.values, "tie_word_embeddings": True})
    spec, parts = decoders.FAMILIES[config.get("model_type")](headless, index)
    return DecoderBody(spec, replace(parts, head=None))


def _with_labels(found: EncoderCheckpoint, config: Config) -> EncoderCheckpoint:
    labels = read_labels(config)
    function = config.choice("problem_type", _PROBLEMS, "single_label_classification")
    is_lone = function == "softmax" and len(labels) == 1  # a softmax of one is always 1
    return replace(found, labels=labels, score_function="sigmoid" if is_lone else function)


def _with_chained_labels(found: EncoderCheckpoint, config: Config) -> EncoderCheckpoint:
    """The labels in the body's config belong to the chain's head only if Pipit fitted it."""
    if not (column := config.section(PROVENANCE_KEY).get("text_column")):
        return _with_labels(found, Config(config.path, {"num_labels": found.outputs}))
    if len((named := _with_labels(found, config)).labels) != found.outputs:
        raise config.error("id2label", f"{found.outputs} labels, one for each of the outputs")
    return replace(named, text_column=str(column))


def _with_stored_head(
    found: EncoderCheckpoint, config: Config, index: TensorIndex
) -> EncoderCheckpoint:
    width, labels = found.body.width, len(found.labels)
    if family := FAMILIES.get(config.get("model_type")):
        return replace(found, head=family.describe_head(config, index, width, labels))
    score = Dense(PartFinder(index).matrix("score", labels, width, bias=False))
    padding_id = next(iter(config.token_ids("pad_token_id")), None)
    return replace(found, head=HeadLayout(("lasttoken",), (score,)), padding_id=padding_id)
