"""Llama, and Mistral, Qwen2 and Qwen3, which differ from it in details."""

from pipit_model.checkpoint.config import Config
from pipit_model.checkpoint.tensors import TensorIndex
from pipit_model.decoders.families.llama_like import LlamaLike
from pipit_model.decoders.families.sliding_window import FULL, read_window
from pipit_model.decoders.layout import BlockLayout, DecoderLayout
from pipit_model.decoders.spec import DecoderSpec


def describe(config: Config, index: TensorIndex) -> tuple[DecoderSpec, DecoderLayout]:
    family = config.get("model_type")
    config.refuse("use_sliding_window")
    kinds = config.get("layer_types", [])
    if not isinstance(kinds, list) or any(kind != FULL for kind in kinds):
        raise config.error("layer_types", f"{FULL} throughout")
    model = LlamaLike(config.with_defaults(head_dim=128) if family == "qwen3" else config, index)

    def qwen2_block(at: str) -> BlockLayout:
        return model.block(at, model.attention(at, qkv_bias=True), model.feed_forward(at))

    blocks = {"qwen2": qwen2_block, "qwen3": model.qwen3_block}
    layout = model.layout(blocks.get(family, model.llama_block))
    return model.spec(), layout


def describe_mistral(config: Config, index: TensorIndex) -> tuple[DecoderSpec, DecoderLayout]:
    """Every layer has the sliding window."""
    config.refuse("layer_types")
    defaults = {"sliding_window": 4096, "num_key_value_heads": 8, "max_position_embeddings": 2**17}
    model = LlamaLike(config.with_defaults(**defaults), index)
    layout = model.layout(lambda at: model.block(at, model.attention(at), model.feed_forward(at)))
    return model.spec(read_window(model.config)), layout


def describe_qwen3_vl(config: Config, index: TensorIndex) -> tuple[DecoderSpec, DecoderLayout]:
    """Its RoPE has axes for time, height and width, but in text all three count alike."""
    config = config.with_defaults(rope_theta=500_000, max_position_embeddings=128_000)
    return describe(Config(config.path, {**config.values, "model_type": "qwen3"}), index)
