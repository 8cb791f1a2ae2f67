"""Gemma 3 for text: norms around each branch, and windowed layers with a different rotation."""

from dataclasses import replace

from pipit_model.checkpoint.config import Config
from pipit_model.checkpoint.parts import ACTIVATIONS
from pipit_model.checkpoint.tensors import TensorIndex
from pipit_model.decoders.families.llama_like import LlamaLike
from pipit_model.decoders.families.rope import read_rope
from pipit_model.decoders.families.sliding_window import FULL, SLIDING, full_every, read_layer_types
from pipit_model.decoders.layout import BlockLayout, DecoderLayout
from pipit_model.decoders.spec import Attention, BlockSpec, DecoderSpec, FeedForward

_ROPES = {name: name for name in ("default", "linear", "llama3", "yarn")}


def describe(config: Config, index: TensorIndex) -> tuple[DecoderSpec, DecoderLayout]:
    config.refuse(
        "final_logit_softcapping", "attn_logit_softcapping", "use_bidirectional_attention"
    )
    config = config.with_defaults(
        vocab_size=262_208,
        head_dim=256,
        num_attention_heads=8,
        num_key_value_heads=4,
        max_position_embeddings=2**17,
        sliding_window=4096,
        tie_word_embeddings=True,
    )
    model = LlamaLike(config, index)
    layout = model.layout(lambda at: with_branch_norms(model, at, model.qwen3_block(at)))
    count, every = len(layout.blocks), config.size("sliding_window_pattern", 6)
    kinds = read_layer_types(config, count) or full_every(every, count)
    ropes = {
        kind: read_rope(_rope_settings(config, kind), model.head_dim, model.context, names=_ROPES)
        for kind in (FULL, SLIDING)
    }
    scale = config.positive("query_pre_attn_scalar", 256) ** -0.5
    spec = model.spec(rope=ropes[FULL], scale=scale)
    full = spec.attentions[0]
    window = config.optional_size("sliding_window")
    sliding = replace(full, rotation=ropes[SLIDING].rotation, window=window)
    mixers = [full if kind == FULL else sliding for kind in kinds]
    return replace(as_gemma(spec, config, mixers), norm_offset=1), layout


def as_gemma(spec: DecoderSpec, config: Config, mixers: list[Attention]) -> DecoderSpec:
    ffn = FeedForward(config.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh"))
    layers = tuple(BlockSpec(mixer, ffn) for mixer in mixers)
    return replace(spec, layers=layers, embedding_scale=spec.width**0.5, overflows_float16=True)


def with_branch_norms(model: LlamaLike, at: str, block: BlockLayout) -> BlockLayout:
    """In Gemma, the norm that Llama has before the feed-forward ends the attention's branch."""
    before, after = (model.norm(f"{at}{side}_feedforward_layernorm") for side in ("pre", "post"))
    return replace(block, mixer_out_norm=block.ffn_norm, ffn_norm=before, ffn_out_norm=after)


def _rope_settings(config: Config, kind: str) -> Config:
    """Older files keep RoPE's settings in three keys, and scale only the full layers."""
    rope = dict(config.section("rope_parameters").section(kind).values)
    if kind == FULL:
        rope |= config.section("rope_scaling").values
    theta = ("rope_theta", 1e6) if kind == FULL else ("rope_local_base_freq", 1e4)
    return Config(config.path, {"rope_parameters": rope, "rope_theta": config.positive(*theta)})
