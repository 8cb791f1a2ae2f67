"""Granite: Llama with four multipliers. Its relatives have experts, or joined matrices."""

from dataclasses import replace

from pipit_model.checkpoint.config import Config
from pipit_model.checkpoint.tensors import TensorIndex
from pipit_model.decoders.families.llama_like import LlamaLike
from pipit_model.decoders.families.sliding_window import FULL
from pipit_model.decoders.layout import (
    DecoderLayout,
    ExpertsLayout,
    FeedForwardLayout,
    JoinedLayout,
)
from pipit_model.decoders.spec import DecoderSpec


def describe(config: Config, index: TensorIndex) -> tuple[DecoderSpec, DecoderLayout]:
    model = LlamaLike(config, index)
    layout = model.layout(model.llama_block)
    return _spec(model), layout


def describe_experts(config: Config, index: TensorIndex) -> tuple[DecoderSpec, DecoderLayout]:
    model = LlamaLike(config.with_defaults(num_local_experts=8, num_experts_per_tok=2), index)
    experts = model.experts("num_local_experts", renormalises=True)
    count, width, wide = experts.count, model.width, model.ffn_width

    def mixture(at: str) -> ExpertsLayout:
        gate_up, down, router = (
            model.find.matrix(f"{at}block_sparse_moe.{name}", count, *shape, bias=False)
            for name, *shape in (
                ("input_linear", 2 * wide, width),
                ("output_linear", width, wide),
                ("router.layer", width),
            )
        )
        pairs = ((replace(gate_up, member=n), replace(down, member=n)) for n in range(count))
        return ExpertsLayout(router, tuple(JoinedLayout(*pair) for pair in pairs))

    layout = model.layout(lambda at: model.llama_block(at, mixture(at)))
    spec = _spec(model)
    layers = tuple(replace(layer, feed_forward=experts) for layer in spec.layers)
    return replace(spec, layers=layers), layout


def describe_granite4(config: Config, index: TensorIndex) -> tuple[DecoderSpec, DecoderLayout]:
    kinds = config.get("layer_types")
    if not isinstance(kinds, list) or any(kind not in ("attention", FULL) for kind in kinds):
        raise config.error("layer_types", "attention throughout: Pipit does not implement Mamba")
    config.with_defaults(num_local_experts=8).refuse("num_local_experts")
    model, wide = LlamaLike(config, index), config.size("shared_intermediate_size", 1024)

    def feed_forward(at: str) -> FeedForwardLayout:
        both = model.find.matrix(f"{at}shared_mlp.input_linear", 2 * wide, model.width, bias=False)
        down = model.find.matrix(f"{at}shared_mlp.output_linear", model.width, wide, bias=False)
        return JoinedLayout(both, down).apart()

    layout = model.layout(lambda at: model.llama_block(at, feed_forward(at)))
    spec = _spec(model)
    if config.get("position_embedding_type") != "rope":
        spec = spec.with_mixers(replace(mixer, rotation=None) for mixer in spec.attentions)
    return spec, layout


def _spec(model: LlamaLike) -> DecoderSpec:
    config = model.config
    spec = model.spec(scale=config.positive("attention_multiplier", 1))
    layer = replace(spec.layers[0], branch_scale=config.positive("residual_multiplier", 1))
    return replace(
        spec,
        layers=(layer,) * len(spec.layers),
        embedding_scale=config.positive("embedding_multiplier", 1),
        logit_scale=1 / config.positive("logits_scaling", 1),
        overflows_float16=True,  # granite-4.0-350m has activations of 93,000
    )
