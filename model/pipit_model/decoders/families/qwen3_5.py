"""Qwen3.5 for text: mostly gated DeltaNet layers, and now and then attention with a gate."""

from dataclasses import replace

from pipit_model.checkpoint.config import Config
from pipit_model.checkpoint.parts import Part
from pipit_model.checkpoint.tensors import TensorIndex
from pipit_model.decoders.families.llama_like import LlamaLike
from pipit_model.decoders.families.rope import read_rope
from pipit_model.decoders.families.sliding_window import FULL, full_every, read_layer_types
from pipit_model.decoders.layout import AttentionLayout, BlockLayout, DecoderLayout, DeltaNetLayout
from pipit_model.decoders.spec import DecoderSpec
from pipit_model.kernels.definitions import DeltaNet

_LINEAR = "linear_attention"


def describe(config: Config, index: TensorIndex) -> tuple[DecoderSpec, DecoderLayout]:
    config = config.with_defaults(
        head_dim=256,
        num_key_value_heads=4,
        max_position_embeddings=2**15,
        partial_rotary_factor=0.25,
    )
    config.refuse("attention_bias")
    config.choice("hidden_act", {"silu": None, "swish": None}, "silu")  # the convolution's too
    model, delta_net = LlamaLike(config, index), _read_delta_net(config)
    every = config.size("full_attention_interval", 4)
    usual = full_every(every, model.layers, other=_LINEAR)
    kinds = read_layer_types(config, model.layers, other=_LINEAR) or usual
    if FULL not in kinds:
        raise config.error("layer_types", f"a list with at least one {FULL}")

    def block(at: str) -> BlockLayout:
        is_full = kinds[int(at.split(".")[1])] == FULL
        mixer = _gated_attention(model, at) if is_full else _delta_net(model, delta_net, at)
        return model.block(at, mixer, model.feed_forward(at))

    spec = model.spec(rope=read_rope(config, model.head_dim, model.context, may_be_partial=True))
    spec = spec.with_mixers(spec.attentions[0] if kind == FULL else delta_net for kind in kinds)
    return replace(spec, norm_offset=1), model.layout(block)


def _read_delta_net(config: Config) -> DeltaNet:
    sizes = DeltaNet(
        key_heads=config.size("linear_num_key_heads", 16),
        value_heads=config.size("linear_num_value_heads", 32),
        key_dim=config.size("linear_key_head_dim", 128),
        value_dim=config.size("linear_value_head_dim", 128),
        taps=config.size("linear_conv_kernel_dim", 4),
    )
    if sizes.value_heads % sizes.key_heads:
        raise config.error("linear_num_key_heads", "a divisor of linear_num_value_heads")
    return sizes


def _gated_attention(model: LlamaLike, at: str) -> AttentionLayout:
    at, width, matrix = f"{at}self_attn.", model.width, model.find.matrix
    queries, keys = model.heads * model.head_dim, model.kv_heads * model.head_dim
    q = matrix(f"{at}q_proj", 2 * queries, width, bias=False)
    kv = matrix([f"{at}k_proj", f"{at}v_proj"], keys, width, bias=False)
    stacked = Part(q.weights + kv.weights, gated_heads=model.heads)
    return AttentionLayout(
        qkv=replace(stacked, rows=range(queries, stacked.shape[0])),
        out=matrix(f"{at}o_proj", width, queries, bias=False),
        query_norm=model.norm(f"{at}q_norm", model.head_dim),
        key_norm=model.norm(f"{at}k_norm", model.head_dim),
        gate=replace(q, gated_heads=model.heads, rows=range(queries)),
    )


def _delta_net(model: LlamaLike, sizes: DeltaNet, at: str) -> DeltaNetLayout:
    at, heads = f"{model.find.prefix}{at}linear_attn.", sizes.value_heads

    def part(name: str, *shape: int) -> Part:
        return Part((model.find.index.require(at + name, *shape),))

    outputs = {"z": sizes.values, "qkv": sizes.channels, "b": heads, "a": heads}
    stacked = (part(f"in_proj_{name}.weight", rows, model.width) for name, rows in outputs.items())
    return DeltaNetLayout(
        projection=Part(tuple(each.weights[0] for each in stacked)),
        convolution=part("conv1d.weight", sizes.channels, 1, sizes.taps),
        log_decay_rate=part("A_log", heads),
        decay_bias=part("dt_bias", heads),
        norm=part("norm.weight", sizes.value_dim),
        out=part("out_proj.weight", model.width, sizes.values),
    )
