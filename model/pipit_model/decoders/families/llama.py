"""Llama, and Qwen2 and Qwen3, which differ from it in details."""

from pipit_model.checkpoint.config import Config
from pipit_model.checkpoint.tensors import TensorIndex
from pipit_model.decoders.families.llama_like import LlamaLike
from pipit_model.decoders.families.sliding_window import FULL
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


def describe_qwen3_vl(config: Config, index: TensorIndex) -> tuple[DecoderSpec, DecoderLayout]:
    """Its RoPE has axes for time, height and width, but in text all three count alike."""
    config = config.with_defaults(rope_theta=500_000, max_position_embeddings=128_000)
    return describe(Config(config.path, {**config.values, "model_type": "qwen3"}), index)
