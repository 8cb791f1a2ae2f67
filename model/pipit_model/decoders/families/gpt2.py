"""GPT-2's config keys and tensor names."""

from pipit_model.checkpoint.config import Config
from pipit_model.checkpoint.parts import ACTIVATIONS, Part
from pipit_model.checkpoint.tensors import TensorIndex
from pipit_model.decoders.layout import BlockLayout, DecoderLayout, find_tokens_and_head
from pipit_model.decoders.spec import DecoderSpec, LayerSpec


def describe(config: Config, index: TensorIndex) -> tuple[DecoderSpec, DecoderLayout]:
    config.refuse("add_cross_attention")
    config.refuse("pruned_heads")
    width, heads = config.size("n_embd", 768), config.size("n_head", 12)
    if width % heads:
        raise config.error("n_head", f"a divisor of n_embd, {width}")
    vocab_size, context = config.size("vocab_size", 50257), config.size("n_positions", 1024)
    ffn_width = config.size("n_inner", 4 * width)
    prefix = "transformer." if "transformer.ln_f.weight" in index else ""

    def part(name: str, *shape: int) -> Part:
        weight = index.require(f"{prefix}{name}.weight", *shape)
        bias = index.require(f"{prefix}{name}.bias", shape[-1])
        return Part((weight,), (bias,), transposed=len(shape) == 2)

    blocks = tuple(
        BlockLayout(
            attention_norm=part(f"h.{layer}.ln_1", width),
            qkv=part(f"h.{layer}.attn.c_attn", width, 3 * width),
            attention_out=part(f"h.{layer}.attn.c_proj", width, width),
            ffn_norm=part(f"h.{layer}.ln_2", width),
            ffn_up=part(f"h.{layer}.mlp.c_fc", width, ffn_width),
            ffn_down=part(f"h.{layer}.mlp.c_proj", ffn_width, width),
        )
        for layer in range(config.size("n_layer", 12))
    )
    tied = config.flag("tie_word_embeddings", True)
    tokens, head = find_tokens_and_head(
        index, f"{prefix}wte.weight", (vocab_size, width), tied=tied
    )
    positions = Part((index.require(f"{prefix}wpe.weight", context, width),))
    scale = (width // heads) ** -0.5 if config.flag("scale_attn_weights", True) else 1.0
    by_depth = config.flag("scale_attn_by_inverse_layer_idx", False)
    activation = config.choice("activation_function", ACTIVATIONS, "gelu_new")
    scales = (scale / (n + 1 if by_depth else 1) for n in range(len(blocks)))
    spec = DecoderSpec(
        vocab_size=vocab_size,
        context_length=context,
        width=width,
        heads=heads,
        kv_heads=heads,
        head_dim=width // heads,
        norm="layer",
        norm_epsilon=config.positive("layer_norm_epsilon", 1e-5),
        layers=tuple(LayerSpec(activation, own) for own in scales),
    )
    return spec, DecoderLayout(tokens, positions, blocks, part("ln_f", width), head)
