"""GPT-2's tokenizer and context on random weights, which are far quicker to run."""

import shutil


def save_tiny_decoder(folder, gpt2_folder):
    from tests.support.tiny_models import save_tiny_model

    save_tiny_model(folder, vocab_size=50257, n_positions=1024, eos_token_id=50256)
    shutil.copy(gpt2_folder / "tokenizer.json", folder)
