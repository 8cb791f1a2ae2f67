"""GPT-NeoX, as in Pythia: attention beside the feed-forward, and partial rotation."""

from dataclasses import replace

from pipit_model.checkpoint.config import Config
from pipit_model.checkpoint.parts import PartFinder
from pipit_model.checkpoint.tensors import TensorIndex
from pipit_model.decoders.families.llama_like import LlamaLike
from pipit_model.decoders.families.rope import read_rope
from pipit_model.decoders.layout import (
    AttentionLayout,
    BlockLayout,
    DecoderLayout,
    FeedForwardLayout,
    find_tokens_and_head,
)
from pipit_model.decoders.spec import DecoderSpec


def describe(config: Config, index: TensorIndex) -> tuple[DecoderSpec, DecoderLayout]:
    width = config.size("hidden_size")
    heads = config.divisor("num_attention_heads", width, "hidden_size")
    # Some settings have other names than Llama's, and every head has keys and values.
    as_llama = {
        "num_key_value_heads": heads,
        "head_dim": width // heads,
        "hidden_act": config.get("hidden_act", "gelu"),
        "rms_norm_eps": config.positive("layer_norm_eps", 1e-5),
        "rope_theta": config.positive("rotary_emb_base", 10_000),
        "partial_rotary_factor": config.positive("rotary_pct", 0.25),
    }
    model = LlamaLike(Config(config.path, {**config.values, **as_llama}), index)
    wide, has_bias = model.ffn_width, config.flag("attention_bias", True)
    find = PartFinder(index, "" if "embed_in.weight" in index else "gpt_neox.")

    def block(at: str) -> BlockLayout:
        qkv = find.matrix(f"{at}attention.query_key_value", 3 * width, width, bias=has_bias)
        out = find.matrix(f"{at}attention.dense", width, width, bias=has_bias)
        up = find.matrix(f"{at}mlp.dense_h_to_4h", wide, width)
        return BlockLayout(
            find.norm(f"{at}input_layernorm", width),
            AttentionLayout(replace(qkv, interleaved_heads=heads), out),
            find.norm(f"{at}post_attention_layernorm", width),
            FeedForwardLayout(up, find.matrix(f"{at}mlp.dense_4h_to_h", width, wide)),
        )

    blocks = tuple(block(f"layers.{n}.") for n in range(model.layers))
    tied = config.flag("tie_word_embeddings", False)
    tokens, head = find_tokens_and_head(
        index, f"{find.prefix}embed_in.weight", (model.vocab_size, width), tied=tied
    )
    spec = model.spec(
        rope=read_rope(model.config, model.head_dim, model.context, may_be_partial=True)
    )
    layer = replace(spec.layers[0], is_parallel=config.flag("use_parallel_residual", True))
    spec = replace(spec, norm="layer", layers=(layer,) * model.layers)
    return spec, DecoderLayout(tokens, None, blocks, find.norm("final_layer_norm", width), head)
