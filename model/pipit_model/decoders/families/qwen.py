"""Qwen2 and Qwen3: Llama with biases or with norms on each head, and perhaps windows or experts."""

from dataclasses import replace
from functools import partial

from pipit_model.checkpoint.config import Config
from pipit_model.checkpoint.tensors import TensorIndex
from pipit_model.decoders.families.llama_like import LlamaLike
from pipit_model.decoders.families.sliding_window import SLIDING, read_layer_types
from pipit_model.decoders.layout import BlockLayout, DecoderLayout, ExpertsLayout, JoinedLayout
from pipit_model.decoders.spec import DecoderSpec


def describe_qwen2(config: Config, index: TensorIndex) -> tuple[DecoderSpec, DecoderLayout]:
    model = LlamaLike(config, index)

    def block(at: str) -> BlockLayout:
        return model.block(at, model.attention(at, qkv_bias=True), model.feed_forward(at))

    layout = model.layout(block)
    return _with_windows(model.spec(), config), layout


def describe_qwen3(config: Config, index: TensorIndex) -> tuple[DecoderSpec, DecoderLayout]:
    model = LlamaLike(config.with_defaults(head_dim=128), index)
    layout = model.layout(model.qwen3_block)
    return _with_windows(model.spec(), config), layout


def describe_qwen3_vl(config: Config, index: TensorIndex) -> tuple[DecoderSpec, DecoderLayout]:
    """Its RoPE has axes for time, height and width, but in text all three count alike."""
    config.refuse("use_sliding_window")
    config = config.with_defaults(rope_theta=500_000, max_position_embeddings=128_000)
    return describe_qwen3(config, index)


def describe_qwen3_experts(config: Config, index: TensorIndex) -> tuple[DecoderSpec, DecoderLayout]:
    config = config.with_defaults(
        num_key_value_heads=4, max_position_embeddings=2**15, num_experts_per_tok=8
    )
    model, wide = LlamaLike(config, index), config.size("moe_intermediate_size", 768)
    count_key = "num_local_experts" if config.get("num_local_experts") else "num_experts"
    experts = model.experts(count_key, renormalises=config.flag("norm_topk_prob", False))
    dense, every = config.get("mlp_only_layers", []), config.size("decoder_sparse_step", 1)
    if not isinstance(dense, list):
        raise config.error("mlp_only_layers", "a list of layers' numbers")
    matrix, width = partial(model.find.matrix, bias=False), model.width

    def expert(at: str) -> JoinedLayout:
        gate_up = matrix([f"{at}gate_proj", f"{at}up_proj"], wide, width)
        return JoinedLayout(gate_up, matrix(f"{at}down_proj", width, wide))

    def block(at: str) -> BlockLayout:
        if (layer := int(at.split(".")[1])) in dense or (layer + 1) % every:
            return model.qwen3_block(at)
        members = tuple(expert(f"{at}mlp.experts.{n}.") for n in range(experts.count))
        router = matrix(f"{at}mlp.gate", experts.count, width)
        return model.qwen3_block(at, ExpertsLayout(router, members))

    layout, spec = model.layout(block), model.spec(_window(config))
    layers = (
        replace(layer, feed_forward=experts)
        if isinstance(parts.feed_forward, ExpertsLayout)
        else layer
        for layer, parts in zip(spec.layers, layout.blocks, strict=True)
    )
    return replace(spec, layers=tuple(layers)), layout


def _window(config: Config) -> int | None:
    """Published configs give a size even where the window is switched off."""
    if not config.flag("use_sliding_window", False):
        return None
    return config.with_defaults(sliding_window=4096).optional_size("sliding_window")


def _with_windows(spec: DecoderSpec, config: Config) -> DecoderSpec:
    window, count = _window(config), len(spec.layers)
    if kinds := read_layer_types(config, count):
        slides = [kind == SLIDING for kind in kinds]
        if any(slides) and not window:
            raise config.error("layer_types", f"without {SLIDING}, unless `use_sliding_window`")
    else:  # in spite of its name, `max_window_layers` counts the first layers, which have none
        first = config.get("max_window_layers", 28) if window else count
        if type(first) is not int:
            raise config.error("max_window_layers", "a number of layers")
        slides = [n >= first for n in range(count)]
    mixers = zip(spec.attentions, slides, strict=True)
    return spec.with_mixers(replace(mixer, window=window if on else None) for mixer, on in mixers)
