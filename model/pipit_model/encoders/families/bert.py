"""BERT, DistilBERT, RoBERTa, XLM-R and MPNet, which differ in little but names."""

from typing import NamedTuple

from pipit_model.checkpoint.config import Config
from pipit_model.checkpoint.parts import ACTIVATIONS, PartFinder
from pipit_model.checkpoint.tensors import TensorIndex
from pipit_model.encoders.layout import Dense, EncoderBlock, EncoderLayout, HeadLayout
from pipit_model.kernels.definitions import Activation


class _Names(NamedTuple):
    prefix: str = "bert."
    # Config keys.
    width: str = "hidden_size"
    heads: str = "num_attention_heads"
    layers: str = "num_hidden_layers"
    ffn_width: str = "intermediate_size"
    activation: str = "hidden_act"
    # Tensors.
    block: str = "encoder.layer"
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    attention: tuple[str, str] = ("attention.output.dense", "attention.output.LayerNorm")
    ffn: tuple[str, str, str] = ("intermediate.dense", "output.dense", "output.LayerNorm")
    head: tuple[str, str] = ("pooler.dense", "classifier")


_ROBERTA = _Names("roberta.", head=("classifier.dense", "classifier.out_proj"))
NAMES = {
    "bert": _Names(),
    "distilbert": _Names(
        *("distilbert.", "dim", "n_heads", "n_layers", "hidden_dim", "activation"),
        block="transformer.layer",
        qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        attention=("attention.out_lin", "sa_layer_norm"),
        ffn=("ffn.lin1", "ffn.lin2", "output_layer_norm"),
        head=("pre_classifier", "classifier"),
    ),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "mpnet": _ROBERTA._replace(
        prefix="mpnet.",
        qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        attention=("attention.attn.o", "attention.LayerNorm"),
    ),
}


def describe(config: Config, index: TensorIndex) -> EncoderLayout:
    family = config.get("model_type")
    names = NAMES[family]
    config.one_of("position_embedding_type", ["absolute"], "absolute")
    find, width = PartFinder.of_body(index, names.prefix), config.size(names.width, 768)
    heads = config.divisor(names.heads, width, "the width", 12)
    ffn_width = config.size(names.ffn_width, 3072)
    positions, padding_id = config.size("max_position_embeddings", 512), None
    if family not in ("bert", "distilbert"):
        padding_id = 1 if family == "mpnet" else (*config.token_ids("pad_token_id"), 1)[0]
        if not 0 <= padding_id < positions - 1:
            raise config.error("pad_token_id", "within max_position_embeddings")

    def block(at: str) -> EncoderBlock:
        (out, attention_norm), (up, down, ffn_norm) = names.attention, names.ffn
        return EncoderBlock(
            qkv=find.matrix([at + name for name in names.qkv], width, width),
            attention_out=find.matrix(at + out, width, width),
            attention_norm=find.norm(at + attention_norm, width),
            ffn_up=find.matrix(at + up, ffn_width, width),
            ffn_down=find.matrix(at + down, width, ffn_width),
            ffn_norm=find.norm(at + ffn_norm, width),
        )

    token_types = distance_bias = None
    if family == "mpnet":  # transformers fills 32 buckets whatever the config says
        distance_bias = find.matrix("encoder.relative_attention_bias", 32, heads, bias=False)
    elif family != "distilbert":
        types = config.size("type_vocab_size", 2)
        token_types = find.matrix("embeddings.token_type_embeddings", types, width, bias=False)
    vocab_size, layers = config.size("vocab_size"), config.size(names.layers)
    return EncoderLayout(
        width=width,
        heads=heads,
        context_length=positions if padding_id is None else positions - padding_id - 1,
        activation=config.choice(names.activation, ACTIVATIONS, "gelu"),
        norm_epsilon=1e-12 if family == "distilbert" else config.positive("layer_norm_eps", 1e-12),
        norms_after=True,
        tokens=find.matrix("embeddings.word_embeddings", vocab_size, width, bias=False),
        positions=find.matrix("embeddings.position_embeddings", positions, width, bias=False),
        token_types=token_types,
        first_norm=find.norm("embeddings.LayerNorm", width),
        blocks=tuple(block(f"{names.block}.{layer}.") for layer in range(layers)),
        distance_bias=distance_bias,
        padding_id=padding_id,
    )


def describe_head(config: Config, index: TensorIndex, width: int, labels: int) -> HeadLayout:
    family, find = config.get("model_type"), PartFinder(index)
    first, last = NAMES[family].head
    find_first = PartFinder.of_body(index, "bert.") if family == "bert" else find
    activation: Activation = "relu" if family == "distilbert" else "tanh"
    hidden = Dense(find_first.matrix(first, width, width), activation)
    return HeadLayout(("cls",), (hidden, Dense(find.matrix(last, labels, width))))
