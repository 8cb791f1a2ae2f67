"""ModernBERT's config keys and tensor names."""

from dataclasses import replace
from typing import Final

from pipit_model.checkpoint.config import Config
from pipit_model.checkpoint.parts import ACTIVATIONS, PartFinder
from pipit_model.checkpoint.tensors import TensorIndex
from pipit_model.decoders.families.rope import read_rope
from pipit_model.decoders.families.sliding_window import FULL, SLIDING, read_layer_types
from pipit_model.encoders.layout import (
    Dense,
    EncoderBlock,
    EncoderLayout,
    HeadLayout,
    LayerNormStep,
)
from pipit_model.kernels.definitions import Rotation

_POOLINGS: Final = ("cls", "mean")
_THETAS = {FULL: ("global_rope_theta", 160_000), SLIDING: ("local_rope_theta", 10_000)}


def describe(config: Config, index: TensorIndex) -> EncoderLayout:
    config.refuse("rope_scaling")
    find, width = PartFinder.of_body(index, "model."), config.size("hidden_size", 768)
    heads = config.divisor("num_attention_heads", width, "the width", 12)
    ffn_width, layers = config.size("intermediate_size", 1152), config.layer_count(22)
    context = config.size("max_position_embeddings", 8192)
    attention_bias, ffn_bias, norm_bias = (
        config.flag(f"{name}_bias", False) for name in ("attention", "mlp", "norm")
    )
    kinds, every = read_layer_types(config, layers), config.size("global_attn_every_n_layers", 3)
    rotations = {kind: _rotation(config, kind, width // heads, context) for kind in _THETAS}

    def block(layer: int) -> EncoderBlock:
        at = f"layers.{layer}."
        kind = kinds[layer] if kinds else SLIDING if layer % every else FULL
        both = find.matrix(f"{at}mlp.Wi", 2 * ffn_width, width, bias=ffn_bias)
        return EncoderBlock(
            qkv=find.matrix(f"{at}attn.Wqkv", 3 * width, width, bias=attention_bias),
            attention_out=find.matrix(f"{at}attn.Wo", width, width, bias=attention_bias),
            attention_norm=find.norm(f"{at}attn_norm", width, bias=norm_bias) if layer else None,
            ffn_gate=replace(both, rows=range(ffn_width)),
            ffn_up=replace(both, rows=range(ffn_width, 2 * ffn_width)),
            ffn_down=find.matrix(f"{at}mlp.Wo", width, ffn_width, bias=ffn_bias),
            ffn_norm=find.norm(f"{at}mlp_norm", width, bias=norm_bias),
            reach=config.size("local_attention", 128) // 2 if kind == SLIDING else None,
            rotation=rotations[kind],
        )

    vocab_size = config.size("vocab_size", 50368)
    return EncoderLayout(
        width=width,
        heads=heads,
        context_length=context,
        activation=config.choice("hidden_activation", ACTIVATIONS, "gelu"),
        norm_epsilon=config.positive("norm_eps", 1e-5),
        norms_after=False,
        tokens=find.matrix("embeddings.tok_embeddings", vocab_size, width, bias=False),
        first_norm=find.norm("embeddings.norm", width, bias=norm_bias),
        blocks=tuple(map(block, range(layers))),
        final_norm=find.norm("final_norm", width, bias=norm_bias),
        has_outliers=True,
    )


def describe_head(config: Config, index: TensorIndex, width: int, labels: int) -> HeadLayout:
    find = PartFinder(index)
    dense = find.matrix("head.dense", width, width, bias=config.flag("classifier_bias", False))
    norm = find.norm("head.norm", width, bias=config.flag("norm_bias", False))
    steps = (
        Dense(dense, config.choice("classifier_activation", ACTIVATIONS, "gelu")),
        LayerNormStep(norm, config.positive("norm_eps", 1e-5)),
        Dense(find.matrix("classifier", labels, width)),
    )
    return HeadLayout((config.one_of("classifier_pooling", _POOLINGS, "cls"),), steps)


def _rotation(config: Config, kind: str, head_dim: int, context: int) -> Rotation:
    rope = config.section("rope_parameters").section(kind)
    rope.one_of("rope_type", ["default"], "default")
    settings = {"rope_parameters": {**rope.values}, "rope_theta": config.positive(*_THETAS[kind])}
    return read_rope(Config(config.path, settings), head_dim, context).rotation
