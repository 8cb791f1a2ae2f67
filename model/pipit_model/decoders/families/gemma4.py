"""Gemma 4's E2B and E4B for text: per-layer embeddings, and last layers that share earlier KV."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

from pipit_model.checkpoint.config import Config
from pipit_model.checkpoint.parts import Part
from pipit_model.checkpoint.tensors import TensorIndex
from pipit_model.decoders.families.gemma3 import as_gemma, with_branch_norms
from pipit_model.decoders.families.llama_like import LlamaLike
from pipit_model.decoders.families.rope import Rope, read_rope
from pipit_model.decoders.families.sliding_window import FULL, SLIDING, full_every, read_layer_types
from pipit_model.decoders.layout import (
    AttentionLayout,
    BlockLayout,
    DecoderLayout,
    LayerInputLayout,
)
from pipit_model.decoders.spec import Attention, DecoderSpec

_DEFAULTS = {
    "vocab_size": 2**18,
    "vocab_size_per_layer_input": 2**18,
    "hidden_size_per_layer_input": 256,
    "head_dim": 256,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 2**17,
    "sliding_window": 512,
    "tie_word_embeddings": True,
}
_DEFAULT_ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}
_FULL_EVERY = 6
_MAY_DIFFER_BY_LAYER = {"head_dim", "num_key_value_heads"}


def describe(config: Config, index: TensorIndex) -> tuple[DecoderSpec, DecoderLayout]:
    config.refuse("enable_moe_block", "attention_k_eq_v")
    if config.get("use_bidirectional_attention") not in (None, "vision"):
        raise config.error("use_bidirectional_attention", "off for text")
    config = config.with_defaults(**_DEFAULTS)
    model, overrides = LlamaLike(config, index), _read_overrides(config)
    kinds = read_layer_types(config, model.layers) or full_every(_FULL_EVERY, model.layers)
    kinds = [*kinds[:-1], FULL]  # transformers makes it so, whatever the config says
    shared = config.get("num_kv_shared_layers", 0)
    if type(shared) is not int or not 0 <= shared < model.layers:
        raise config.error("num_kv_shared_layers", "fewer than num_hidden_layers")
    first_shared, rope = model.layers - shared, cache(partial(_read_rope, model))
    latest_to_store = {kind: number for number, kind in enumerate(kinds[:first_shared])}
    mixers: list[Attention] = []

    def block(at: str) -> BlockLayout:
        """Called for the layers in their order. It also collects their mixers."""
        number, values = len(mixers), dict(config.values)
        kind, source = kinds[number], None
        if "per_layer_config" in values:
            values |= overrides.get(number, {})
        elif kind == FULL:
            values["head_dim"] = config.size("global_head_dim", 512)
        if number >= first_shared and config.flag("use_double_wide_mlp", False):
            values["intermediate_size"] = 2 * model.ffn_width
        layer = LlamaLike(Config(config.path, values), index)
        if number < first_shared:
            parts = layer.qwen3_block(at)
        else:
            if (source := latest_to_store.get(kind)) is None:
                raise config.error("num_kv_shared_layers", f"few enough to leave a {kind} layer")
            stored = mixers[source]
            if (stored.kv_heads, stored.head_dim) != (layer.kv_heads, layer.head_dim):
                raise config.error("per_layer_config", "the same for layers that share their KV")
            parts = layer.block(at, _queries_only(layer, at), layer.feed_forward(at))
        mixer = Attention(
            layer.heads,
            layer.kv_heads,
            layer.head_dim,
            scale=1,
            rotation=rope(kind, layer.head_dim).rotation,
            window=config.size("sliding_window") if kind == SLIDING else None,
            normalises_values=True,
            reads_layer=source,
        )
        mixers.append(mixer)
        parts = with_branch_norms(layer, at, parts)
        return replace(parts, layer_input=_layer_input(model, number, at))

    layout = model.layout(block)
    has_cap = config.get("final_logit_softcapping") is not None
    spec = replace(
        as_gemma(model.spec(rope=rope(SLIDING, model.head_dim)), config, mixers),
        logit_cap=config.positive("final_logit_softcapping") if has_cap else None,
    )
    norm = model.norm("per_layer_projection_norm", config.size("hidden_size_per_layer_input"))
    # Published files hold key and value weights even for the layers that share.
    unread = tuple(
        f"{model.find.prefix}layers.{number}.self_attn.{name}_"
        for number in range(first_shared, model.layers)
        for name in "kv"
    )
    spare = tuple(tensor for name, tensor in index.tensors.items() if name.startswith(unread))
    return spec, replace(layout, layer_input_norm=norm, spare=spare)


def _read_rope(model: LlamaLike, kind: str, head_dim: int) -> Rope:
    """`proportional` has the frequencies of the whole head, but turns only the first pairs."""
    config = model.config.with_defaults(rope_parameters=_DEFAULT_ROPES)
    rope = config.section("rope_parameters").section(kind)
    whole = {"factor": 1, **rope.values, "partial_rotary_factor": 1}
    settings = {"rope_parameters": whole, "rope_theta": rope.positive("rope_theta")}
    names = {"default": "default", "proportional": "linear"}
    found = read_rope(Config(config.path, settings), head_dim, model.context, names=names)
    if rope.get("rope_type") != "proportional":
        return found
    if (share := rope.positive("partial_rotary_factor", 1)) > 1:
        raise rope.error("partial_rotary_factor", "at most 1")
    turning = found.rotation.frequencies[: int(share * head_dim // 2)]
    still = (0.0,) * (head_dim // 2 - len(turning))
    return Rope(replace(found.rotation, frequencies=turning + still))


def _read_overrides(config: Config) -> dict[int, Mapping[str, Any]]:
    by_layer = config.section("per_layer_config")
    if not all(
        key.isdecimal()
        and len(key) < 10
        and by_layer.section(key).values.keys() <= _MAY_DIFFER_BY_LAYER
        for key in by_layer.values
    ):
        wanted = "keyed by layer, and set only head_dim and num_key_value_heads"
        raise config.error("per_layer_config", wanted)
    return {int(key): by_layer.section(key).values for key in by_layer.values}


def _queries_only(layer: LlamaLike, at: str) -> AttentionLayout:
    queries, bias = layer.heads * layer.head_dim, layer.config.flag("attention_bias", False)
    return AttentionLayout(
        qkv=layer.find.matrix(f"{at}self_attn.q_proj", queries, layer.width, bias=bias),
        out=layer.find.matrix(f"{at}self_attn.o_proj", layer.width, queries, bias=bias),
        query_norm=layer.norm(f"{at}self_attn.q_norm", layer.head_dim),
    )


def _layer_input(model: LlamaLike, number: int, at: str) -> LayerInputLayout:
    """One table and one projection hold the inputs of all the layers, side by side."""
    find, width = model.find, model.width
    size = model.config.size("hidden_size_per_layer_input")
    share, all_sizes = range(number * size, (number + 1) * size), model.layers * size
    if (vocab := model.config.size("vocab_size_per_layer_input")) < model.vocab_size:
        raise model.config.error("vocab_size_per_layer_input", "at least vocab_size")
    table = find.matrix("embed_tokens_per_layer", vocab, all_sizes, bias=False)
    projection = find.matrix("per_layer_model_projection", all_sizes, width, bias=False)
    return LayerInputLayout(
        table=replace(table, columns=share),
        from_embedding=replace(projection, rows=share),
        gate=find.matrix(f"{at}per_layer_input_gate", size, width, bias=False),
        out=find.matrix(f"{at}per_layer_projection", width, size, bias=False),
        out_norm=model.norm(f"{at}post_per_layer_input_norm"),
        stream_scale=Part((find.index.require(f"{find.prefix}{at}layer_scalar", 1),)),
    )
