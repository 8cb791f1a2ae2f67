"""Opens the folder of an embedding model, a reranker or a classifier of texts or tokens."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from pipit_model.checkpoint.config import Config
from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.checkpoint.hub import Snapshot
from pipit_model.checkpoint.labels import PROVENANCE_KEY, peek_config, read_labels
from pipit_model.checkpoint.lora import Adapter
from pipit_model.checkpoint.parts import PartFinder, Parts, named_parts, refuse_unused
from pipit_model.checkpoint.source import (
    CHAT_TEMPLATE_FILES,
    CONFIG_FILE,
    MODULES_FILE,
    fetch_token_lists,
    fetch_tokenizer,
    has_tokenizer,
    is_adapter,
)
from pipit_model.checkpoint.summaries import format_memory, format_parts, format_some
from pipit_model.checkpoint.tensors import AnyTensors, TensorIndex, weight_files
from pipit_model.decoders import checkpoint as decoders
from pipit_model.decoders.layout import DecoderLayout
from pipit_model.decoders.spec import DecoderSpec
from pipit_model.encoders import adapters
from pipit_model.encoders.chain import Chain, fetch_chain
from pipit_model.encoders.families import bert, embedding_gemma, modernbert, nomic_bert
from pipit_model.encoders.layout import Dense, EncoderLayout, HeadLayout, Step

ScoreFunction = Literal["softmax", "sigmoid", "none"]

FAMILIES = dict.fromkeys(bert.NAMES, bert) | {"modernbert": modernbert, "nomic_bert": nomic_bert}

_LABELS_TOKENS = "ForTokenClassification"
_CLASSIFIES = ("ForSequenceClassification", _LABELS_TOKENS)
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
    tokenizer_folder: Path
    body: EncoderLayout | DecoderBody
    head: HeadLayout
    labels: tuple[str, ...] = ()  # one for each output; an embedding model has none
    score_function: ScoreFunction = "none"
    padding_id: int | None = None  # a decoder's classifier reads the last token that is not this
    text_column: str | None = None  # of the table that Pipit trained it on
    files: tuple[Path, ...] = ()  # every file that the answers depend on

    @staticmethod
    def recognises(folder: Path) -> bool:
        """Also any other encoder, so that its refusal lists the families of encoders."""
        if (folder / MODULES_FILE).exists() or adapters.added_head(folder) in _CLASSIFIES:
            return True
        config = peek_config(folder)
        return not is_adapter(folder) and (
            str(config.get("model_type")) in FAMILIES
            or embedding_gemma.recognises(config)
            or _ANY_ENCODER.search(config.architecture) is not None
            or "type_vocab_size" in config.values  # which BERT's relatives have, and no decoder
            or "bert" in str(config.get("model_type"))
        )

    @staticmethod
    def screen(folder: Path) -> None:
        if not Adapter.find(folder):
            config = Config.read(folder / CONFIG_FILE)
            _check_architecture(config, is_chained=(folder / MODULES_FILE).exists())
            _describe_body(config, AnyTensors(config))

    @staticmethod
    def fetch_side_files(snapshot: Snapshot, essential: bool) -> None:
        if essential:
            fetch_chain(snapshot)
            snapshot.fetch("tokenizer_config.json")  # which says whether text is lowered
            Chain.read(snapshot.folder)  # to refuse it before the weights come
        if essential and is_adapter(snapshot.folder):  # or the base's would be used
            snapshot.fetch(CONFIG_FILE)
            fetch_tokenizer(snapshot, or_word_pieces=True)
        if not essential:
            fetch_tokenizer(snapshot, or_word_pieces=True)
            fetch_token_lists(snapshot)
            is_encoder = str(peek_config(snapshot.folder).get("model_type")) in FAMILIES
            if not is_encoder or Chain.read(snapshot.folder).reads_messages:
                snapshot.fetch(CHAT_TEMPLATE_FILES["default"])

    @classmethod
    def open(cls, folder: Path, other_base: str | None = None) -> "EncoderCheckpoint":
        """`folder` holds a model, or a LoRA adapter of the base that it names or of another."""
        adapter = Adapter.find(folder, other_base)
        base = Chain.read(adapter.locate_base(lambda _: cls) if adapter else folder)
        config, chain = Config.read(base.body_folder / CONFIG_FILE), base
        if adapter and (adapters.added_head(folder) or (folder / MODULES_FILE).exists()):
            chain = Chain.read(folder)
        _check_architecture(config, is_chained=bool(base.modules))
        index = TensorIndex.read(base.body_folder)
        files = (config.path, *chain.files, *weight_files(base.body_folder))
        has_its_tokenizer = adapter and (has_tokenizer(folder) or (folder / "vocab.txt").exists())
        if adapter:
            config, index = adapters.merge(adapter, config, index)
            files = (*files, *adapter.files)
        body, has_head = _describe_body(config, index), config.architecture.endswith(_CLASSIFIES)
        if chain.files and not (chain.modules or has_head):
            raise CheckpointError(f"{chain.files[0]} has no Pooling, so it gives no vector")
        if chain.scores_logits:
            if not isinstance(body, DecoderBody):
                raise config.error("model_type", "a language model's, since LogitScore follows it")
            head = chain.logit_head(*decoders.FAMILIES[config.get("model_type")](config, index))
        else:
            head = chain.head(body.width) if chain.modules else HeadLayout(("mean",))
        found = cls(chain, folder if has_its_tokenizer else base.body_folder, body, head)
        if chain.gives_scores:
            found = _with_chained_labels(found, config)
        elif has_head and not chain.modules:
            found = _with_stored_head(_with_labels(found, config), config, index)
        refuse_unused(index, found.parts())
        return replace(found, files=files)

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
    def kind(self) -> Literal["embedding", "reranker", "text-classifier", "token-classifier"]:
        if not self.head.pooling:
            return "token-classifier"
        return "text-classifier" if self.labels[1:] else "reranker" if self.labels else "embedding"

    @property
    def may_have_pair_template(self) -> bool:
        """Without a chain to say so, CrossEncoder uses any chat template that it finds."""
        if self.chain.files:
            return self.chain.reads_messages
        return self.kind == "reranker" and isinstance(self.body, DecoderBody)

    @property
    def vocab_size(self) -> int:
        body = self.body
        return body.spec.vocab_size if isinstance(body, DecoderBody) else body.tokens.shape[0]

    @property
    def token_types(self) -> int:
        table = None if isinstance(self.body, DecoderBody) else self.body.token_types
        return table.shape[0] if table else 1

    def summary(self) -> list[str]:
        steps = [type(step).__name__.removesuffix("Step") for step in self.head.steps]
        pooling = (
            " + ".join(self.head.pooling if self.padding_id is None else ["lasttoken"]) or "no"
        )
        scores = f"{self.score_function} of {format_some(self.labels)}"
        return [
            f"{self.kind} model of width {self.body.width}, "
            f"context {self.chain.max_tokens or self.body.context_length:,}",
            f"chain: {', '.join([f'{pooling} pooling', *steps])}",
            f"output: {scores if self.labels else f'{self.outputs} dimensions'}",
            *([f"prompts: {', '.join(self.chain.prompts)}"] if self.chain.prompts else []),
            *format_parts(self.parts()),
            *format_memory(self.parameters),
        ]


def _check_architecture(config: Config, *, is_chained: bool) -> None:
    if str(config.get("model_type")) not in (*FAMILIES, *decoders.FAMILIES):
        raise config.error(
            "model_type",
            f"an encoder that Pipit implements: {', '.join(FAMILIES)} or EmbeddingGemma. With a "
            f"head or a chain of modules, it may also be a decoder: {', '.join(decoders.FAMILIES)}",
        )
    name = config.architecture
    if not (is_chained or name.endswith(_CLASSIFIES) or _HAS_ONLY_STATES.search(name)):
        raise config.error("architectures", f"a plain encoder, or one {' or '.join(_CLASSIFIES)}")


def _describe_body(config: Config, index: TensorIndex) -> EncoderLayout | DecoderBody:
    config.refuse("quantization_config", "pruned_heads", "add_cross_attention")
    if config.get("model_type") != "nomic_bert":  # whose code is the one that Pipit implements
        config.refuse("auto_map")
    if embedding_gemma.recognises(config):
        return embedding_gemma.describe(config, index)
    if family := FAMILIES.get(config.get("model_type")):
        config.refuse("is_decoder")
        layout: EncoderLayout = family.describe(config, index)
        return layout
    config.refuse("use_bidirectional_attention")
    if not config.flag("is_causal", True):
        raise config.error("is_causal", "true, since a decoder's tokens see only those before them")
    headless = Config(config.path, {**config.values, "tie_word_embeddings": True})
    spec, parts = decoders.FAMILIES[config.get("model_type")](headless, index)
    if spec.recurrent_bytes:
        raise config.error("model_type", "one without recurrent layers, to embed or classify")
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
    family = FAMILIES.get(config.get("model_type"))
    if config.architecture.endswith(_LABELS_TOKENS):
        name = "score" if "score.weight" in index else "classifier"
        last = PartFinder(index).matrix(name, labels, width, bias=f"{name}.bias" in index)
        steps: tuple[Step, ...] = (Dense(last),)
        if family is modernbert:  # whose head is the same for tokens as for texts
            steps = modernbert.describe_head(config, index, width, labels).steps
        return replace(found, head=HeadLayout((), steps), score_function="softmax")
    if family:
        return replace(found, head=family.describe_head(config, index, width, labels))
    score = Dense(PartFinder(index).matrix("score", labels, width, bias=False))
    padding_id = next(iter(config.token_ids("pad_token_id")), None)
    # With padding, the reader leaves unpooled all that comes before the token to be read.
    head = HeadLayout(("lasttoken" if padding_id is None else "cls",), (score,))
    return replace(found, head=head, padding_id=padding_id)
