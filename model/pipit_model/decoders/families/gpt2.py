"""GPT-2's config keys and tensor names."""

from pipit_model.checkpoint.config import Config
from pipit_model.checkpoint.parts import ACTIVATIONS, Part
from pipit_model.checkpoint.tensors import TensorIndex
from pipit_model.decoders.families.homemade_gpt import explain_config
from pipit_model.decoders.layout import (
    AttentionLayout,
    BlockLayout,
    DecoderLayout,
    FeedForwardLayout,
    find_tokens_and_head,
)
from pipit_model.decoders.spec import Attention, BlockSpec, DecoderSpec, FeedForward


def describe(config: Config, index: TensorIndex) -> tuple[DecoderSpec, DecoderLayout]:
    config.refuse("add_cross_attention", "pruned_heads")
    width = config.size("n_embd", 768)
    heads = config.divisor("n_head", width, "n_embd", 12)
    vocab_size, context = config.size("vocab_size", 50257), config.size("n_positions", 1024)
    wide = config.size("n_inner", 4 * width)
    prefix = "transformer." if "transformer.ln_f.weight" in index else ""

    first = "h.0.attn.c_attn.weight"
    if any(n.endswith(first) and t.shape == (3 * width, width) for n, t in index.tensors.items()):
        explain_config(index, "is for transformers' GPT-2, which stores its matrices transposed")

    def part(name: str, *shape: int) -> Part:
        weight = index.require(f"{prefix}{name}.weight", *shape)
        bias = index.require(f"{prefix}{name}.bias", shape[-1])
        return Part((weight,), (bias,), transposed=len(shape) == 2)

    def block(at: str) -> BlockLayout:
        qkv, out = (
            part(f"{at}attn.c_attn", width, 3 * width),
            part(f"{at}attn.c_proj", width, width),
        )
        up, down = part(f"{at}mlp.c_fc", width, wide), part(f"{at}mlp.c_proj", wide, width)
        before, between = part(f"{at}ln_1", width), part(f"{at}ln_2", width)
        return BlockLayout(before, AttentionLayout(qkv, out), between, FeedForwardLayout(up, down))

    blocks = tuple(block(f"h.{n}.") for n in range(config.size("n_layer", 12)))
    tied = config.flag("tie_word_embeddings", True)
    tokens, head = find_tokens_and_head(
        index, f"{prefix}wte.weight", (vocab_size, width), tied=tied
    )
    positions = Part((index.require(f"{prefix}wpe.weight", context, width),))
    scale = (width // heads) ** -0.5 if config.flag("scale_attn_weights", True) else 1.0
    by_depth = config.flag("scale_attn_by_inverse_layer_idx", False)
    ffn = FeedForward(config.choice("activation_function", ACTIVATIONS, "gelu_new"))
    scales = (scale / (n + 1 if by_depth else 1) for n in range(len(blocks)))
    spec = DecoderSpec(
        vocab_size=vocab_size,
        context_length=context,
        width=width,
        norm="layer",
        norm_epsilon=config.positive("layer_norm_epsilon", 1e-5),
        layers=tuple(BlockSpec(Attention(heads, heads, width // heads, s), ffn) for s in scales),
    )
    return spec, DecoderLayout(tokens, positions, blocks, part("ln_f", width), head)
