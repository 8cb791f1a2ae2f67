"""ViT's config keys and tensor names."""

from pipit_model.checkpoint.config import Config
from pipit_model.checkpoint.parts import ACTIVATIONS, Part, PartFinder
from pipit_model.checkpoint.tensors import TensorIndex
from pipit_model.encoders.layout import Dense, EncoderBlock, EncoderLayout, HeadLayout


def picture_shape(config: Config) -> tuple[int, int, int]:
    return config.size("num_channels", 3), *config.height_and_width("image_size", 224)


def describe(config: Config, index: TensorIndex) -> EncoderLayout:
    find, width = PartFinder.of_body(index, "vit."), config.size("hidden_size", 768)
    ffn_width, qkv_bias = config.size("intermediate_size", 3072), config.flag("qkv_bias", True)
    (channels, *sides), patch = picture_shape(config), config.height_and_width("patch_size", 16)
    tokens = 1 + (sides[0] // patch[0]) * (sides[1] // patch[1])

    def block(at: str) -> EncoderBlock:
        qkv = [f"{at}attention.attention.{name}" for name in ("query", "key", "value")]
        return EncoderBlock(
            qkv=find.matrix(qkv, width, width, bias=qkv_bias),
            attention_out=find.matrix(f"{at}attention.output.dense", width, width),
            attention_norm=find.norm(f"{at}layernorm_before", width),
            ffn_up=find.matrix(f"{at}intermediate.dense", ffn_width, width),
            ffn_down=find.matrix(f"{at}output.dense", width, ffn_width),
            ffn_norm=find.norm(f"{at}layernorm_after", width),
        )

    layers = config.size("num_hidden_layers", 12)
    return EncoderLayout(
        width=width,
        heads=config.divisor("num_attention_heads", width, "the width", 12),
        context_length=tokens,
        activation=config.choice("hidden_act", ACTIVATIONS, "gelu"),
        norm_epsilon=config.positive("layer_norm_eps", 1e-12),
        norms_after=False,
        tokens=find.matrix("embeddings.patch_embeddings.projection", width, channels, *patch),
        positions=Part(
            (index.require(f"{find.prefix}embeddings.position_embeddings", 1, tokens, width),)
        ),
        blocks=tuple(block(f"encoder.layer.{layer}.") for layer in range(layers)),
        final_norm=find.norm("layernorm", width),
        class_token=Part((index.require(f"{find.prefix}embeddings.cls_token", 1, 1, width),)),
    )


def describe_head(config: Config, index: TensorIndex, width: int, labels: int) -> HeadLayout:
    return HeadLayout(("cls",), (Dense(PartFinder(index).matrix("classifier", labels, width)),))
