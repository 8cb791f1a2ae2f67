"""Mistral: Llama with a sliding window in every layer."""

from pipit_model.checkpoint.config import Config
from pipit_model.checkpoint.tensors import TensorIndex
from pipit_model.decoders.families.llama_like import LlamaLike
from pipit_model.decoders.families.sliding_window import read_window
from pipit_model.decoders.layout import (
    DecoderLayout,
)
from pipit_model.decoders.spec import DecoderSpec


def describe(config: Config, index: TensorIndex) -> tuple[DecoderSpec, DecoderLayout]:
    config.refuse("layer_types")
    defaults = {"sliding_window": 4096, "num_key_value_heads": 8, "max_position_embeddings": 2**17}
    model = LlamaLike(config.with_defaults(**defaults), index)
    layout = model.layout(lambda at: model.block(at, model.attention(at), model.feed_forward(at)))
    return model.spec(read_window(model.config)), layout
