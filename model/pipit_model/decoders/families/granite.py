"""Granite: Llama with four multipliers."""

from dataclasses import replace

from pipit_model.checkpoint.config import Config
from pipit_model.checkpoint.tensors import TensorIndex
from pipit_model.decoders.families.llama_like import LlamaLike
from pipit_model.decoders.layout import (
    DecoderLayout,
)
from pipit_model.decoders.spec import DecoderSpec


def describe(config: Config, index: TensorIndex) -> tuple[DecoderSpec, DecoderLayout]:
    model = LlamaLike(config, index)
    layout = model.layout(model.llama_block)
    spec = model.spec(scale=config.positive("attention_multiplier", 1))
    layer = replace(spec.layers[0], branch_scale=config.positive("residual_multiplier", 1))
    return replace(
        spec,
        layers=(layer,) * len(spec.layers),
        embedding_scale=config.positive("embedding_multiplier", 1),
        logit_scale=1 / config.positive("logits_scaling", 1),
    ), layout
