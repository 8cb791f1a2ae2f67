"""nomic-embed-text: a BERT with RoPE in place of a position table, SwiGLU, and no biases.

Its config has transformers' keys, the keys of Nomic's own code, or both.
"""

from pipit_model.checkpoint.config import Config
from pipit_model.checkpoint.parts import ACTIVATIONS, PartFinder
from pipit_model.checkpoint.tensors import TensorIndex
from pipit_model.decoders.families.rope import read_rope
from pipit_model.encoders.layout import Dense, EncoderBlock, EncoderLayout, HeadLayout

_PREFIX = "nomic_bert."
_TRAINED_CONTEXT = 2048
_NOMIC_KEYS = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
    "n_inner": "intermediate_size",
    "layer_norm_epsilon": "layer_norm_eps",
    "rotary_emb_base": "rope_theta",
}
_UNSUPPORTED = (
    *("prenorm", "parallel_block", "causal", "use_rms_norm", "num_experts", "moe_every_n_layers"),
    *("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"),
    *("rotary_emb_interleaved", "rotary_emb_scale_base"),
)


def describe(config: Config, index: TensorIndex) -> EncoderLayout:
    config.refuse(*_UNSUPPORTED)
    config.one_of("activation_function", ["swiglu"], "swiglu")
    if config.positive("rotary_emb_fraction", 1) != 1:
        raise config.error("rotary_emb_fraction", "1, since this family rotates whole heads")
    renamed = {new: config.get(old) for old, new in _NOMIC_KEYS.items() if config.get(old)}
    config = config.with_defaults(**renamed).with_defaults(rope_theta=1000)
    find, width = PartFinder.of_body(index, _PREFIX), config.size("hidden_size", 768)
    heads = config.divisor("num_attention_heads", width, "the width", 12)
    ffn_width = config.size("intermediate_size", 3072)
    # Past the length that it was trained on, Nomic's code may stretch the rotation.
    context = config.size("max_position_embeddings", _TRAINED_CONTEXT)
    trained = _TRAINED_CONTEXT if config.get("rotary_scaling_factor") else context
    context = min(context, config.size("max_trained_positions", trained))
    names = {name: name for name in ("default", "dynamic", "linear", "yarn")}
    rotation = read_rope(config, width // heads, context, names=names).rotation

    def block(at: str) -> EncoderBlock:
        return EncoderBlock(
            qkv=find.matrix(f"{at}attn.Wqkv", 3 * width, width, bias=False),
            attention_out=find.matrix(f"{at}attn.out_proj", width, width, bias=False),
            attention_norm=find.norm(f"{at}norm1", width),
            ffn_up=find.matrix(f"{at}mlp.fc11", ffn_width, width, bias=False),
            ffn_gate=find.matrix(f"{at}mlp.fc12", ffn_width, width, bias=False),
            ffn_down=find.matrix(f"{at}mlp.fc2", width, ffn_width, bias=False),
            ffn_norm=find.norm(f"{at}norm2", width),
            rotation=rotation,
        )

    vocab_size, layers = config.size("vocab_size", 30528), config.size("num_hidden_layers", 12)
    types = config.size("type_vocab_size", 2)
    return EncoderLayout(
        width=width,
        heads=heads,
        context_length=context,
        activation=config.choice("hidden_act", ACTIVATIONS, "silu"),
        norm_epsilon=config.positive("layer_norm_eps", 1e-12),
        norms_after=True,
        tokens=find.matrix("embeddings.word_embeddings", vocab_size, width, bias=False),
        token_types=find.matrix("embeddings.token_type_embeddings", types, width, bias=False),
        first_norm=find.norm("emb_ln", width),
        blocks=tuple(block(f"encoder.layers.{layer}.") for layer in range(layers)),
        has_outliers=True,
    )


def describe_head(config: Config, index: TensorIndex, width: int, labels: int) -> HeadLayout:
    pooler = PartFinder.of_body(index, _PREFIX).matrix("pooler.dense", width, width)
    classifier = PartFinder(index).matrix("classifier", labels, width)
    return HeadLayout(("cls",), (Dense(pooler, "tanh"), Dense(classifier)))
