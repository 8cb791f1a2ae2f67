"""Small random encoders, saved by transformers beside real tokenizers."""

import torch
import transformers

TOKENIZERS = {
    "bert": "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "roberta": "FacebookAI/roberta-base",
    "xlm-roberta": "FacebookAI/xlm-roberta-base",
    "mpnet": "sentence-transformers/all-mpnet-base-v2",
    "modernbert": "sentence-transformers/all-MiniLM-L6-v2",
    "nomic_bert": "sentence-transformers/all-MiniLM-L6-v2",
    "gemma3_text": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "gpt2": "openai-community/gpt2",
    "llama": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
_SIZES = {"hidden_size": 24, "num_attention_heads": 2, "num_hidden_layers": 2}
_OF_FAMILY = {
    "distilbert": {"hidden_dim": 40},
    "gpt2": {},
    "gemma3_text": {  # EmbeddingGemma
        "use_bidirectional_attention": True,
        "sliding_window": 10,
        "intermediate_size": 40,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "layer_types": ["sliding_attention", "full_attention"],
        "query_pre_attn_scalar": 5,
    },
    "llama": {"intermediate_size": 40, "num_key_value_heads": 1},
    "modernbert": {"intermediate_size": 40, "local_attention": 10, "num_hidden_layers": 4},
}


def randomise(model):
    """Wide enough that a wrong position, bias or norm shows."""
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        is_scale = weight.ndim == 1 and name.endswith("weight")
        weight.data = torch.randn_like(weight) * 0.25 + is_scale
    return model.eval()


def save_tiny_encoder(folder, family="bert", head="AutoModel", **settings):
    """Returns the model and its tokenizer, as transformers loads them again."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        TOKENIZERS.get(family, TOKENIZERS["llama"])
    )
    tokenizer.model_max_length, tokenizer.chat_template = 160, None
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokens = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    config = _SIZES | tokens | {"max_position_embeddings": 162}
    config |= _OF_FAMILY.get(family, {"intermediate_size": 40}) | settings
    model_type = getattr(transformers, head)
    model = randomise(model_type.from_config(transformers.AutoConfig.for_model(family, **config)))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, transformers.AutoTokenizer.from_pretrained(folder)
