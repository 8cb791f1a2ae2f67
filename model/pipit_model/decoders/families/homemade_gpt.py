"""A GPT that its user trained with nanoGPT or with the code of Raschka's book.

Its config is the dict that built it, which names no `model_type`. Its weights are the state dict,
with matrices as `nn.Linear` keeps them.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from pipit_model.checkpoint.config import Config
from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.checkpoint.parts import ACTIVATIONS, Part, PartFinder, refuse_unused
from pipit_model.checkpoint.source import CONFIG_FILE, locate
from pipit_model.checkpoint.tensors import TensorIndex
from pipit_model.decoders.layout import (
    AttentionLayout,
    BlockLayout,
    DecoderLayout,
    FeedForwardLayout,
    find_tokens_and_head,
)
from pipit_model.decoders.spec import Attention, BlockSpec, DecoderSpec, FeedForward

_GPT2 = "openai-community/gpt2"
_GPT2_VOCAB_SIZES = range(50_257, 51_201)  # as it is, or padded to a round number
_NORM_EPSILON = 1e-5

_OTHER_KEYS = ("vocab_size", "bias", "qkv_bias", "activation_function")
# A key with one of these words is about training, or about what the tensors themselves show.
_HARMLESS_WORD = re.compile(
    r"(^|_)(p?drop(out)?|lr|learning|decay|betas?\d?|grad(ient)?|warmup|optimizer|batch|epochs?"
    r"|iters?|steps|eval|log|wandb|seed|init|dataset|dir|device|dtype|compile|backend|checkpoint"
    r"|flash|tie|tied|tying|token_id|architectures|version)(_|$)"
)

_FindMatrix = Callable[[str, int, int], Part]  # from its name, its outputs and its inputs


class _Dialect(NamedTuple):
    """What one code base calls things."""

    author: str
    config_name: str  # of the dict, in that code
    size_keys: tuple[str, str, str, str]  # the width, heads, layers and context
    tables: tuple[str, str, str]  # of tokens, of positions, and the head
    activation: str  # unless the config has `activation_function`


_NANOGPT = _Dialect(
    "nanoGPT",
    "`model_args`",
    ("n_embd", "n_head", "n_layer", "block_size"),
    ("transformer.wte.weight", "transformer.wpe.weight", "lm_head.weight"),
    "gelu",
)
_RASCHKA = _Dialect(
    "Raschka's book",
    "such as `GPT_CONFIG_124M`",
    ("emb_dim", "n_heads", "n_layers", "context_length"),
    ("tok_emb.weight", "pos_emb.weight", "out_head.weight"),
    "gelu_new",
)


def recognises(config: Config) -> bool:
    return config.get("model_type") is None and bool({"n_embd", "emb_dim"} & config.values.keys())


def describe(config: Config, index: TensorIndex) -> tuple[DecoderSpec, DecoderLayout]:
    _refuse_lecture_layout(index)
    dialect = _RASCHKA if "emb_dim" in config.values else _NANOGPT
    width, heads, layers, context = map(config.size, dialect.size_keys)
    config.divisor(dialect.size_keys[1], width, dialect.size_keys[0])
    _refuse_unknown_keys(config, dialect)
    activation = config.choice("activation_function", ACTIVATIONS, dialect.activation)
    vocab_size, prefix = config.size("vocab_size"), _prefix(index, dialect) or ""
    tokens_name, positions_name, head_name = (prefix + name for name in dialect.tables)
    find = PartFinder(index, prefix)
    has_bias = dialect is _RASCHKA or config.flag("bias", True)

    def matrix(name: str, outputs: int, inputs: int) -> Part:
        stored = index.tensors.get(f"{prefix}{name}.weight")
        if stored and outputs != inputs and stored.shape == (inputs, outputs):
            raise CheckpointError(
                f"{stored.path}: `{stored.name}` is stored as [inputs, outputs], the other way "
                f"round from {dialect.author}. Save the state dict as it is, with no matrix "
                "transposed. For a model from transformers, use its `save_pretrained`"
            )
        return find.matrix(name, outputs, inputs, bias=has_bias)

    def norm(name: str) -> Part:
        if dialect is _NANOGPT:
            return find.norm(name, width, bias=has_bias)
        scale, shift = (index.require(f"{prefix}{name}.{end}", width) for end in ("scale", "shift"))
        return Part((scale,), (shift,))

    def raschka_block(at: str) -> BlockLayout:
        names = [f"{at}att.W_{name}" for name in ("query", "key", "value")]
        qkv = find.matrix(names, width, width, bias=config.flag("qkv_bias", False))
        mixer = AttentionLayout(qkv, matrix(f"{at}att.out_proj", width, width))
        up = matrix(f"{at}ff.layers.0", 4 * width, width)
        ffn = FeedForwardLayout(up, matrix(f"{at}ff.layers.2", width, 4 * width))
        return BlockLayout(norm(f"{at}norm1"), mixer, norm(f"{at}norm2"), ffn)

    if dialect is _NANOGPT:
        places = (f"transformer.h.{n}." for n in range(layers))
        blocks = tuple(gpt2_block(at, matrix, norm, width, 4 * width) for at in places)
    else:
        blocks = tuple(raschka_block(f"trf_blocks.{n}.") for n in range(layers))
    final_norm = norm("transformer.ln_f" if dialect is _NANOGPT else "final_norm")
    tokens, head = find_tokens_and_head(
        index, tokens_name, (vocab_size, width), tied=True, head_name=head_name
    )
    positions = Part((index.require(positions_name, context, width),))
    layout = DecoderLayout(tokens, positions, blocks, final_norm, head)
    # People change these models, so any weight that is left over means another computation.
    weights = index.tensors.keys() - {tokens_name, head_name}
    refuse_unused(index, layout.parts(), *weights)
    mixer = Attention(heads, heads, width // heads, (width // heads) ** -0.5)
    block_specs = (BlockSpec(mixer, FeedForward(activation)),) * layers
    return DecoderSpec(vocab_size, context, width, "layer", _NORM_EPSILON, block_specs), layout


def gpt2_block(
    at: str, matrix: _FindMatrix, norm: Callable[[str], Part], width: int, wide: int
) -> BlockLayout:
    """nanoGPT kept GPT-2's names, though it stores the matrices the other way round."""
    qkv = matrix(f"{at}attn.c_attn", 3 * width, width)
    mixer = AttentionLayout(qkv, matrix(f"{at}attn.c_proj", width, width))
    up, down = matrix(f"{at}mlp.c_fc", wide, width), matrix(f"{at}mlp.c_proj", width, wide)
    return BlockLayout(norm(f"{at}ln_1"), mixer, norm(f"{at}ln_2"), FeedForwardLayout(up, down))


def explain_config(index: TensorIndex, problem: str) -> None:
    """If these are such a model's weights, says how to write its config."""
    _refuse_lecture_layout(index)
    for dialect in (_NANOGPT, _RASCHKA):
        if _prefix(index, dialect) is not None:
            keys = ", ".join([*dialect.size_keys, "vocab_size"])
            raise CheckpointError(
                f"{index.folder / CONFIG_FILE} {problem}. For a model from {dialect.author}, leave "
                f"the weights as they are, and save the dict that built it ({dialect.config_name}) "
                f"as that file, with `json.dump` and nothing added. It has {keys}"
            )


def usual_tokenizer(folder: Path, vocab_size: int) -> Path:
    """GPT-2's, which both code bases use unless they are told otherwise."""
    if vocab_size not in _GPT2_VOCAB_SIZES:
        raise CheckpointError(
            f"{folder} has no tokenizer.json, and its {vocab_size:,} tokens are not GPT-2's "
            f"{_GPT2_VOCAB_SIZES.start:,}. Save its tokenizer there, or name a model that has the "
            "same one with --tokenizer. docs/your-gpt.md shows how to write one for characters"
        )
    return locate(_GPT2, None)


def _refuse_unknown_keys(config: Config, dialect: _Dialect) -> None:
    """Its author may have added a setting, such as a window, that leaves the tensors alike."""
    others = config.values.keys() - {*dialect.size_keys, *_OTHER_KEYS}
    if unknown := sorted(key for key in others if not _HARMLESS_WORD.search(key.lower())):
        raise CheckpointError(
            f"{config.path} has {', '.join(f'`{key}`' for key in unknown)}, which the model of "
            f"{dialect.author} lacks, and Pipit does not implement. Remove a key only if it "
            "changes nothing that the model computes. Name an activation as `activation_function`"
        )


def _refuse_lecture_layout(index: TensorIndex) -> None:
    if name := next((n for n in index.tensors if n.endswith("sa.heads.0.key.weight")), None):
        raise CheckpointError(
            f"{index.folder} holds the GPT of Karpathy's video lecture, with matrices for each "
            f"head, such as `{name}`. Pipit does not read that layout, but it reads nanoGPT's "
            "and that of Raschka's book"
        )


def _prefix(index: TensorIndex, dialect: _Dialect) -> str | None:
    """What `torch.compile` or DistributedDataParallel put before each name. None: another model."""
    marker = dialect.tables[1]
    return next((n.removesuffix(marker) for n in index.tensors if n.endswith(marker)), None)
