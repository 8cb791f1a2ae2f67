"""Small tokenizers and adapters, written by the libraries that users write them with."""

import json
import warnings

import peft
import tokenizers
import torch
import transformers

from tests.support.tiny_models import TINY_VOCAB

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}>"
_CORPUS = [
    "the pipit's song, at 12345 or 123.\n\n I'M the (pipit) caf\u00e9 that sings 12345",
    "meadow birds hover quickly",
]


def trained_bpe():
    """A byte-level tokenizer of TINY_VOCAB tokens, with <|endoftext|> as id 0."""
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(
        _CORPUS, TINY_VOCAB, 1, show_progress=False, special_tokens=["<|endoftext|>"]
    )
    assert tokenizer.get_vocab_size() == TINY_VOCAB
    return tokenizer


def tiny_tokenizer(kind=transformers.GPT2Tokenizer, **settings):
    model = json.loads(trained_bpe().to_str())["model"]
    return kind(vocab=model["vocab"], merges=list(map(tuple, model["merges"])), **settings)


def save_adapter(folder, base, *, vocab_size=None, base_name=None, seed=0, **settings):
    """An adapter for the model in the folder `base`, moved at random as training would move it."""
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **settings)).eval()
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data += torch.randn(parameter.shape) * 0.1
        model.save_pretrained(folder)
    if base_name:  # afterwards, or PEFT would look it up
        model.peft_config["default"].base_model_name_or_path = base_name
        model.peft_config["default"].save_pretrained(folder)
    return model
