"""A GPT-2 whose next token depends only on the position, so that a test can dictate its reply."""

import tokenizers
import torch

from tests.support.tiny_models import tiny_model

EOS = 50256
POISON = 666  # feeding this token gives NaN logits

# Each script is recited after a prompt of so many tokens.
SCRIPTS = {
    1: ["ab", "cd", "e?\n", "f"],
    5: [47249, 222, "!"],  # U+1F600 in two tokens
    8: ["\u2028", "\u0085", "!"],
    11: ["ab", EOS, "cd"],
    14: ["ab", "cd", POISON, "f"],
}


def cue(script):
    return [0] * script


def save_scripted_model(folder, gpt2_folder):
    tokenizer = tokenizers.Tokenizer.from_file(str(gpt2_folder / "tokenizer.json"))
    tokenizer.add_tokens(["e?\n", "\u2028", "\u0085"])
    sizes = {"n_embd": 32, "n_head": 1, "n_layer": 1, "n_positions": 32}
    model = tiny_model(
        vocab_size=tokenizer.get_vocab_size(), eos_token_id=EOS, tie_word_embeddings=False, **sizes
    )
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
        model.transformer.ln_f.weight += 1
        model.transformer.wpe.weight += torch.eye(32)
        model.transformer.wte.weight[POISON] = torch.nan
        for start, script in SCRIPTS.items():
            for position, token in enumerate(script, start - 1):
                token_id = tokenizer.token_to_id(token) if isinstance(token, str) else token
                model.lm_head.weight[token_id, position] = 20
    model.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
