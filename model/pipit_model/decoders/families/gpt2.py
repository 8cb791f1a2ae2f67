"""GPT-2's config keys and tensor names."""

from pipit_model.checkpoint.config import Config
from pipit_model.checkpoint.parts import ACTIVATIONS, Part
from pipit_model.checkpoint.tensors import TensorIndex
from pipit_model.decoders.families.homemade_gpt import explain_config, gpt2_block
from pipit_model.decoders.layout import DecoderLayout, find_tokens_and_head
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

    def part(name: str, outputs: int = width, *inputs: int) -> Part:
        """Without `inputs`, it is a norm."""
        weight = index.require(f"{prefix}{name}.weight", *inputs, outputs)
        bias = index.require(f"{prefix}{name}.bias", outputs)
        return Part((weight,), (bias,), transposed=bool(inputs))

    layers = config.size("n_layer", 12)
    blocks = tuple(gpt2_block(f"h.{n}.", part, part, width, wide) for n in range(layers))
    tied = config.flag("tie_word_embeddings", True)
    tokens, head = find_tokens_and_head(
        index, f"{prefix}wte.weight", (vocab_size, width), tied=tied
    )
    positions = Part((index.require(f"{prefix}wpe.weight", context, width),))
    scale = (width // heads) ** -0.5 if config.flag("scale_attn_weights", True) else 1.0
    by_depth = config.flag("scale_attn_by_inverse_layer_idx", False)
    ffn = FeedForward(config.choice("activation_function", ACTIVATIONS, "gelu_new"))
    scales = (scale / (n + 1 if by_depth else 1) for n in range(layers))
    spec = DecoderSpec(
        vocab_size=vocab_size,
        context_length=context,
        width=width,
        norm="layer",
        norm_epsilon=config.positive("layer_norm_epsilon", 1e-5),
        layers=tuple(BlockSpec(Attention(heads, heads, width // heads, s), ffn) for s in scales),
    )
    return spec, DecoderLayout(tokens, positions, blocks, part("ln_f"), head)
