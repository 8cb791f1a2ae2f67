"""Config keys and tensor names of Llama, and of Qwen2 and Qwen3, which differ in details."""

from pipit_model.checkpoint.config import Config
from pipit_model.checkpoint.families.rope import read_rope
from pipit_model.checkpoint.layout import (
    ACTIVATIONS,
    BlockLayout,
    DecoderLayout,
    Part,
    find_tokens_and_head,
)
from pipit_model.checkpoint.tensors import TensorIndex
from pipit_model.spec import DecoderSpec, LayerSpec


def describe(config: Config, index: TensorIndex) -> tuple[DecoderSpec, DecoderLayout]:
    family = config.get("model_type")
    config.refuse("use_sliding_window")
    kinds = config.get("layer_types", [])
    if not isinstance(kinds, list) or any(kind != "full_attention" for kind in kinds):
        raise config.error("layer_types", "full_attention throughout")
    width, heads = config.size("hidden_size"), config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.error("num_key_value_heads", f"a divisor of num_attention_heads, {heads}")
    head_dim = config.size("head_dim", 128 if family == "qwen3" else width // heads)
    ffn_width, vocab_size = config.size("intermediate_size"), config.size("vocab_size")
    context = config.size("max_position_embeddings", 2048)
    out_bias = family != "qwen2" and config.flag("attention_bias", False)
    qkv_bias = family == "qwen2" or out_bias
    ffn_bias = family == "llama" and config.flag("mlp_bias", False)
    prefix = "" if "norm.weight" in index else "model."

    def part(scope: str, has_bias: bool = False, **shapes: tuple[int, ...]) -> Part:
        names = {f"{prefix}{scope}{name}": shape for name, shape in shapes.items()}
        weights = tuple(index.require(f"{name}.weight", *shape) for name, shape in names.items())
        biases = (index.require(f"{name}.bias", shape[0]) for name, shape in names.items())
        return Part(weights, tuple(biases) if has_bias else ())

    def block(scope: str) -> BlockLayout:
        attention, ffn = f"{scope}self_attn.", f"{scope}mlp."
        queries, keys = (heads * head_dim, width), (kv_heads * head_dim, width)
        return BlockLayout(
            attention_norm=part(scope, input_layernorm=(width,)),
            qkv=part(attention, qkv_bias, q_proj=queries, k_proj=keys, v_proj=keys),
            attention_out=part(attention, out_bias, o_proj=queries[::-1]),
            ffn_norm=part(scope, post_attention_layernorm=(width,)),
            ffn_gate=part(ffn, ffn_bias, gate_proj=(ffn_width, width)),
            ffn_up=part(ffn, ffn_bias, up_proj=(ffn_width, width)),
            ffn_down=part(ffn, ffn_bias, down_proj=(width, ffn_width)),
            query_norm=part(attention, q_norm=(head_dim,)) if family == "qwen3" else None,
            key_norm=part(attention, k_norm=(head_dim,)) if family == "qwen3" else None,
        )

    blocks = tuple(block(f"layers.{layer}.") for layer in range(config.size("num_hidden_layers")))
    tied = config.flag("tie_word_embeddings", False)
    tokens, head = find_tokens_and_head(
        index, f"{prefix}embed_tokens.weight", (vocab_size, width), tied=tied
    )
    rope = read_rope(config, head_dim, context)
    activation = config.choice("hidden_act", ACTIVATIONS, "silu")
    layer = LayerSpec(activation, head_dim**-0.5 * rope.score_scale, rope.frequencies)
    spec = DecoderSpec(
        vocab_size=vocab_size,
        context_length=context,
        width=width,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        norm="rms",
        norm_epsilon=config.positive("rms_norm_eps", 1e-6),
        layers=(layer,) * len(blocks),
    )
    return spec, DecoderLayout(tokens, None, blocks, part("", norm=(width,)), head)
