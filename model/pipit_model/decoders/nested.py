"""Finds the language model in a checkpoint that also holds encoders for pictures or sound."""

from pipit_model.checkpoint.config import Config

# From the `model_type` of such a checkpoint to that of its language model.
NESTED = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "qwen3_5": "qwen3_5_text",
    "qwen3_vl": "qwen3_vl_text",
}
# Where the outer config sets these, transformers reads them there.
_OUTER_KEYS = ("tie_word_embeddings", "eos_token_id", "quantization_config")


def text_config(config: Config) -> Config:
    """The config as it would be if the language model had been saved alone."""
    text_type = NESTED.get(str(config.get("model_type")))
    if text_type is None:
        return config
    outer = {key: config.get(key) for key in _OUTER_KEYS if config.get(key) is not None}
    architecture = config.architecture.replace("ForConditionalGeneration", "ForCausalLM")
    identity = {"model_type": text_type, "architectures": [architecture]}
    return Config(config.path, {**config.section("text_config").values, **outer, **identity})
