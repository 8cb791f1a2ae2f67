"""Llama, and Mistral, which adds a sliding window."""

from pipit_model.checkpoint.config import Config
from pipit_model.checkpoint.tensors import TensorIndex
from pipit_model.decoders.families.llama_like import LlamaLike
from pipit_model.decoders.families.sliding_window import SLIDING, read_layer_types
from pipit_model.decoders.layout import DecoderLayout
from pipit_model.decoders.spec import DecoderSpec


def describe(config: Config, index: TensorIndex) -> tuple[DecoderSpec, DecoderLayout]:
    config.refuse("use_sliding_window")
    model = LlamaLike(config, index)
    if SLIDING in (read_layer_types(config, model.layers) or ()):
        raise config.error("layer_types", f"without {SLIDING}, which Llama does not have")
    layout = model.layout(model.llama_block)
    return model.spec(), layout


def describe_mistral(config: Config, index: TensorIndex) -> tuple[DecoderSpec, DecoderLayout]:
    """Every layer has the sliding window."""
    config.refuse("layer_types")
    defaults = {"sliding_window": 4096, "num_key_value_heads": 8, "max_position_embeddings": 2**17}
    model = LlamaLike(config.with_defaults(**defaults), index)
    layout = model.layout(lambda at: model.block(at, model.attention(at), model.feed_forward(at)))
    return model.spec(model.config.optional_size("sliding_window")), layout
