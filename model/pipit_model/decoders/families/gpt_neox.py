"""GPT-NeoX, as in Pythia: attention beside the feed-forward, and partial rotation."""

from dataclasses import replace

from pipit_model.checkpoint.config import Config
from pipit_model.checkpoint.parts import ACTIVATIONS, PartFinder
from pipit_model.checkpoint.tensors import TensorIndex
from pipit_model.decoders.families.rope import read_rope
from pipit_model.decoders.layout import (
    AttentionLayout,
    BlockLayout,
    DecoderLayout,
    FeedForwardLayout,
    find_tokens_and_head,
)
from pipit_model.decoders.spec import Attention, BlockSpec, DecoderSpec, FeedForward


def describe(config: Config, index: TensorIndex) -> tuple[DecoderSpec, DecoderLayout]:
    width, heads = config.size("hidden_size"), config.size("num_attention_heads")
    if width % heads:
        raise config.error("num_attention_heads", f"a divisor of hidden_size, {width}")
    wide, vocab_size = config.size("intermediate_size"), config.size("vocab_size")
    context, head_dim = config.size("max_position_embeddings", 2048), width // heads
    has_bias = config.flag("attention_bias", True)
    find = PartFinder(index, "" if "embed_in.weight" in index else "gpt_neox.")

    def block(at: str) -> BlockLayout:
        qkv = find.matrix(f"{at}attention.query_key_value", 3 * width, width, bias=has_bias)
        out = find.matrix(f"{at}attention.dense", width, width, bias=has_bias)
        up = find.matrix(f"{at}mlp.dense_h_to_4h", wide, width)
        return BlockLayout(
            find.norm(f"{at}input_layernorm", width),
            AttentionLayout(replace(qkv, interleaved_heads=heads), out),
            find.norm(f"{at}post_attention_layernorm", width),
            FeedForwardLayout(up, find.matrix(f"{at}mlp.dense_4h_to_h", width, wide)),
        )

    blocks = tuple(block(f"layers.{n}.") for n in range(config.size("num_hidden_layers")))
    tied = config.flag("tie_word_embeddings", False)
    tokens, head = find_tokens_and_head(
        index, f"{find.prefix}embed_in.weight", (vocab_size, width), tied=tied
    )
    # Older files name the base and the rotated share of a head differently.
    theta, share = config.positive("rotary_emb_base", 10_000), config.positive("rotary_pct", 0.25)
    usual = Config(
        config.path, {**config.values, "rope_theta": theta, "partial_rotary_factor": share}
    )
    rope = read_rope(usual, head_dim, context, may_be_partial=True)
    layer = BlockSpec(
        Attention(heads, heads, head_dim, head_dim**-0.5, rope.rotation),
        FeedForward(config.choice("hidden_act", ACTIVATIONS, "gelu")),
        is_parallel=config.flag("use_parallel_residual", True),
    )
    spec = DecoderSpec(
        vocab_size=vocab_size,
        context_length=context,
        width=width,
        norm="layer",
        norm_epsilon=config.positive("layer_norm_eps", 1e-5),
        layers=(layer,) * len(blocks),
        short_length=rope.short_length,
    )
    return spec, DecoderLayout(tokens, None, blocks, find.norm("final_layer_norm", width), head)
