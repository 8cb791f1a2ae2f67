"""SmolLM3: Llama with some layers that do not rotate."""

from dataclasses import replace

from pipit_model.checkpoint.config import Config
from pipit_model.checkpoint.tensors import TensorIndex
from pipit_model.decoders.families.llama_like import LlamaLike
from pipit_model.decoders.families.sliding_window import FULL, SLIDING, read_layer_types
from pipit_model.decoders.layout import DecoderLayout
from pipit_model.decoders.spec import DecoderSpec


def describe(config: Config, index: TensorIndex) -> tuple[DecoderSpec, DecoderLayout]:
    config = config.with_defaults(
        num_key_value_heads=4,
        max_position_embeddings=2**15,
        rope_theta=2e6,
        tie_word_embeddings=True,
    )
    model = LlamaLike(config, index)
    layout = model.layout(model.llama_block)
    spec, count = model.spec(), model.layers
    every = config.size("no_rope_layer_interval", 4)
    # In spite of its name, this lists the layers that do rotate.
    rotates = config.get("no_rope_layers", [(n + 1) % every > 0 for n in range(count)])
    if not isinstance(rotates, list) or len(rotates) < count:
        raise config.error("no_rope_layers", "1 or 0 for each layer")
    slides = config.flag("use_sliding_window", False) and config.optional_size("sliding_window")
    kinds = read_layer_types(config, count) or [
        SLIDING if slides and not turns else FULL for turns in rotates
    ]
    return spec.with_mixers(
        replace(
            mixer,
            rotation=mixer.rotation if rotates[n] else None,
            window=config.size("sliding_window") if kinds[n] == SLIDING else None,
        )
        for n, mixer in enumerate(spec.attentions)
    ), layout
