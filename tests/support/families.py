"""Tiny decoders with each family's own features."""

import json

from tests.support.tiny_models import save_tiny_model

LONG = {"short_factor": [1, 1.1, 1.2, 1.5, 2, 2.5], "long_factor": [1.5, 3, 5, 9, 20, 31]}
PHI4 = {
    "original_max_position_embeddings": 40,
    "rope_parameters": LONG | {"rope_type": "longrope", "partial_rotary_factor": 0.75},
}
GEMMA = {
    "sliding_window": 9,
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "query_pre_attn_scalar": 24,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 70.0},
    },
}
GEMMA4 = {
    "sliding_window": 9,
    "num_hidden_layers": 5,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"]
    + ["sliding_attention"] * 2
    + ["full_attention"],
    "global_head_dim": 32,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 24,
    "vocab_size_per_layer_input": 300,
    "final_logit_softcapping": 3.0,
}
GRANITE = {
    "embedding_multiplier": 12,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.22,
    "logits_scaling": 8,
}
GRANITE_4 = GRANITE | {
    "layer_types": ["attention"] * 2,
    "num_local_experts": 0,
    "shared_intermediate_size": 40,
    "mamba_n_heads": 4,
}
EXPERTS = {"num_experts_per_tok": 3}
QWEN_EXPERTS = EXPERTS | {"num_experts": 18, "moe_intermediate_size": 20}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 11}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
WIDE_DELTA_NET = {
    "layer_types": ["full_attention", "linear_attention", "linear_attention"],
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 40,
    "linear_value_head_dim": 80,
    "linear_conv_kernel_dim": 2,
}
CASES = {
    "mistral": ("mistral", {"sliding_window": 21}),
    "mistral without a window": ("mistral", {"sliding_window": None}),
    "gemma": ("gemma3_text", GEMMA),
    "gemma 4": ("gemma4_text", GEMMA4),
    "gemma 4 without shared layers": ("gemma4_text", GEMMA4 | {"num_kv_shared_layers": 0}),
    "gemma 4 with wide heads": ("gemma4_text", GEMMA4 | {"head_dim": 256, "global_head_dim": 512}),
    "phi-3": ("phi3", {"sliding_window": 16}),
    "phi-4-mini": ("phi3", PHI4),
    "granite": ("granite", GRANITE | {"attention_bias": True}),
    "granite with experts": ("granitemoe", GRANITE | EXPERTS | {"num_local_experts": 7}),
    "granite 4": ("granitemoehybrid", GRANITE_4 | {"position_embedding_type": "rope"}),
    "granite 4 without positions": ("granitemoehybrid", GRANITE_4),
    "qwen3 with experts": ("qwen3_moe", QWEN_EXPERTS | {"norm_topk_prob": True}),
    "qwen3 with some experts": ("qwen3_moe", QWEN_EXPERTS | QWEN_WINDOW | {"mlp_only_layers": [0]}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, "rope_parameters": YARN}),
    "smollm3 with a window": (
        "smollm3",
        {"no_rope_layers": [0, 1], "use_sliding_window": True, "sliding_window": 5},
    ),
    "qwen2 with a window": ("qwen2", QWEN_WINDOW | {"max_window_layers": 1}),
    "qwen3 with a window": ("qwen3", QWEN_WINDOW | {"max_window_layers": 0}),
    "qwen3.5": ("qwen3_5_text", {}),
    "qwen3.5 with wide heads, ending in a recurrent layer": ("qwen3_5_text", WIDE_DELTA_NET),
    "pythia": ("gpt_neox", {}),
    "neox in series": ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False}),
}

PLAIN = {name: (name, {}) for name in ("gpt2", "llama", "qwen2", "qwen3")}


def save_family(folder, case):
    family, settings = (CASES | PLAIN)[case]
    return save_tiny_model(folder, family, **json.loads(json.dumps(settings)))


def rewrite_config(folder, without=(), **settings):
    values = json.loads((folder / "config.json").read_text())
    kept = {key: value for key, value in values.items() if key not in without}
    (folder / "config.json").write_text(json.dumps(kept | settings))
