"""Our forward pass against transformers'."""

import pytest
import tokenizers
import torch
import transformers

from pipit_model.kernels.sampling import SamplingParams
from pipit_server.engine.decoder.messages import Request
from tests.support.engines import open_engine, run
from tests.support.references import assert_matches_transformers
from tests.support.tiny_models import reference_logprobs, save_tiny_model

PROSE = (
    "The pipits are small, slender birds of open ground. They walk rather than hop, and most of "
    "them are streaked brown above and pale below, so that a watcher often tells one kind from "
    "another by its call. In spring the male climbs steeply into the air and sings as he glides "
    "down again. "
)


@pytest.mark.slow
def test_real_gpt2_to_the_end_of_its_context(gpt2_folder):
    tokenizer = tokenizers.Tokenizer.from_file(str(gpt2_folder / "tokenizer.json"))
    text = "".join(f"Day {day * 37 % 100}. {PROSE[day * 11 :]}\n" for day in range(24))
    model = transformers.AutoModelForCausalLM.from_pretrained(gpt2_folder, dtype=torch.float32)
    prompt = tokenizer.encode(text).ids[:984]
    assert len(prompt) + 40 == model.config.n_positions
    assert_matches_transformers(gpt2_folder, model, prompt, 40, tolerance=1e-3)

    short = tokenizer.encode("Hello, my name is").ids
    generated = model.generate(torch.tensor([short]), do_sample=False, max_new_tokens=24)
    output = assert_matches_transformers(gpt2_folder, model, short, 24, tolerance=1e-3)
    assert short + output.token_ids == generated[0].tolist()


@pytest.mark.parametrize(
    "settings",
    [
        *({"activation_function": name} for name in ("gelu_new", "gelu", "relu", "silu")),
        {"n_inner": 50, "n_embd": 20, "n_head": 4, "layer_norm_epsilon": 0.1},
        {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True},
        {"tie_word_embeddings": False},
    ],
    ids=str,
)
def test_gpt2_honours_its_config(tmp_path, settings):
    assert_matches_transformers(tmp_path, save_tiny_model(tmp_path, **settings))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"head_dim": 8, "num_key_value_heads": 6, "tie_word_embeddings": True}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 32}),
    ],
    ids=str,
)
def test_the_llama_family(tmp_path, family, settings):
    assert_matches_transformers(tmp_path, save_tiny_model(tmp_path, family, **settings))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bits_are_closer_to_32_than_transformers_own(gpt2_folder, dtype):
    ids = tokenizers.Tokenizer.from_file(str(gpt2_folder / "tokenizer.json")).encode(PROSE).ids

    def theirs(dtype):
        model = transformers.AutoModelForCausalLM.from_pretrained(gpt2_folder, dtype=dtype)
        return reference_logprobs(model, ids)[range(len(ids) - 1), ids[1:]]

    request = Request(0, ids, 1, SamplingParams(logprobs=0), score_prompt=True)
    scores = run(open_engine(gpt2_folder, dtype=dtype), request)[0].prompt_logprobs
    exact, ours = theirs("float32"), torch.tensor([entry.chosen for entry in scores])
    assert (ours - exact).abs().mean() < (theirs(dtype) - exact).abs().mean()
