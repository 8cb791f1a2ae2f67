"""Small random models, built and saved by transformers, which is then their reference."""

import torch
import transformers

TINY_VOCAB = 300

_GPT2 = {"n_embd": 48, "n_head": 3, "n_layer": 2, "n_positions": 128}
_LLAMA = {
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_hidden_layers": 2,
    "max_position_embeddings": 128,
}
_PLAIN_HEADS = {"head_dim": ..., "num_attention_heads": 3, "pad_token_id": 0}
_CHANGES = {
    "gpt_neox": _PLAIN_HEADS | {"num_key_value_heads": ...},
    "phi3": _PLAIN_HEADS | {"num_key_value_heads": 1},
    "qwen3_5_text": {
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 12,
        "linear_value_head_dim": 20,
    },
    "smollm3": {"pad_token_id": 0},
}


def tiny_settings(family):
    tokens = {"vocab_size": TINY_VOCAB, "bos_token_id": 0, "eos_token_id": 0}
    sizes = _GPT2 if family == "gpt2" else _LLAMA | _CHANGES.get(family, {})
    return tokens | {key: value for key, value in sizes.items() if value is not ...}


def tiny_model(family="gpt2", seed=0, **settings):
    config = transformers.AutoConfig.for_model(family, **(tiny_settings(family) | settings))
    return randomised(transformers.AutoModelForCausalLM.from_config(config), seed)


def randomised(model, seed=0):
    """Every parameter is random, biases and norms too, so that a skipped one shows."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        is_scale = parameter.ndim == 1 and name.endswith("weight")
        parameter.data = torch.randn(parameter.shape, generator=generator) * 0.2 + is_scale
        if name.endswith("k_norm.weight") and model.config.model_type == "gemma4_text":
            parameter.data /= len(parameter) ** 0.5  # its scores have no other scale
        if name.endswith("A_log"):  # so that some heads remember for hundreds of tokens
            parameter.data -= torch.linspace(0, 6, len(parameter))
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5, generator=generator)
    return model.eval()


def save_tiny_model(folder, family="gpt2", **settings):
    model = tiny_model(family, **settings)
    model.save_pretrained(folder)
    return model


@torch.inference_mode()
def reference_logprobs(model, token_ids):
    """[len(token_ids), vocab]: row i is the distribution of the token after token i."""
    ids = torch.tensor([token_ids], device=model.device)
    return model(ids).logits[0].float().log_softmax(-1).cpu()
