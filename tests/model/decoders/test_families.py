"""Windows, partial rotation, further norms, multipliers and parallel blocks, by family."""

import re
from dataclasses import replace

import pytest
import torch
import transformers

from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.decoders.checkpoint import DecoderCheckpoint
from pipit_model.kernels.sampling import SamplingParams
from pipit_server.engine.decoder.messages import Request
from tests.support.engines import open_engine, run
from tests.support.families import CASES, LONG, PLAIN, rewrite_config, save_family
from tests.support.references import assert_matches_transformers
from tests.support.tiny_models import TINY_VOCAB, reference_logprobs

READS_THE_NORM = re.compile(r"\.([qkv]_proj|qkv_proj|query_key_value|c_attn|in_proj_\w+)\.weight")


@pytest.mark.parametrize("case", CASES)
def test_it_matches_transformers(tmp_path, case):
    assert_matches_transformers(tmp_path, save_family(tmp_path, case))


def add_outliers(model):
    """As in trained models: a few channels are far larger than the rest, among the mixers' inputs
    and within the feed-forward layers, and the weights that read them are as much smaller."""
    parameters = dict(model.named_parameters())
    for name, scale in parameters.items():
        block, _, norm = name.removesuffix(".weight").rpartition(".")
        if norm in ("input_layernorm", "ln_1") and name.endswith(".weight"):
            scale.data[[3, 17]] *= 30
            for other, weight in parameters.items():
                if other.startswith(f"{block}.") and READS_THE_NORM.search(other):
                    (weight.data.T if "c_attn" in other else weight.data)[:, [3, 17]] /= 30
        if norm == "up_proj" and name.endswith(".weight"):
            scale.data[5] *= 100
            parameters[f"{block}.down_proj.weight"].data[:, 5] /= 100


@pytest.mark.parametrize("case", CASES | PLAIN)
def test_with_outliers_it_stays_near_transformers_in_the_default_format(tmp_path, case):
    add_outliers(model := save_family(tmp_path, case))
    model.save_pretrained(tmp_path)
    prompt = [(7 * n) % TINY_VOCAB for n in range(100)]
    engine = open_engine(tmp_path)
    assert engine.runner.kernels.weights.name == "int16"
    output = run(engine, Request(0, prompt, 1, SamplingParams(logprobs=0), score_prompt=True))[0]
    expected = reference_logprobs(model, prompt)[range(99), prompt[1:]]
    errors = (torch.tensor([entry.chosen for entry in output.prompt_logprobs]) - expected).abs()
    # The random weights of these two magnify any rounding.
    assert errors.mean() < (0.04 if case == "gemma" or case.startswith("qwen3.5") else 0.01)


@pytest.mark.parametrize(
    "case",
    ["mistral", "gemma", "gemma 4", "phi-4-mini", "pythia", "qwen3.5", "granite with experts"],
)
@pytest.mark.parametrize("dtype", [pytest.param("float32", marks=pytest.mark.slow), "int16"])
def test_the_same_bits_in_a_crowd_from_the_cache_and_after_preemption(tmp_path, case, dtype):
    save_family(tmp_path, case)
    shared = [(11 * n) % 7 for n in range(70)]  # which repeats, so that guesses are made
    requests = [
        Request(n, [*shared[:length], n], 45, SamplingParams(seed=n, temperature=n % 2, logprobs=1))
        for n, length in enumerate([70, 69, 35, 3, 33, 50, 38, 39])
    ]
    plain = {"dtype": dtype, "speculation": False}
    alone = {own.id: run(open_engine(tmp_path, **plain), own)[own.id] for own in requests}
    engine = open_engine(tmp_path, dtype=dtype, kv_cache_tokens=240, step_tokens=23)
    crowd = run(engine, *requests)
    assert crowd == alone
    assert crowd.preemptions
    assert any(output.cached_tokens for output in crowd.values())
    for request in requests:
        assert run(engine, request)[request.id] == alone[request.id]


def test_longrope_computes_a_sequence_anew_when_it_outgrows_the_short_context(tmp_path):
    model, prompt = save_family(tmp_path, "phi-4-mini"), list(range(10, 44))
    engine = open_engine(tmp_path, dtype="float32")
    request = Request(0, prompt, 14, SamplingParams(seed=1, logprobs=0))
    output = run(engine, request)[0]
    for count, (token, entry) in enumerate(zip(output.token_ids, output.logprobs, strict=True)):
        expected = reference_logprobs(model, prompt + output.token_ids[:count])[-1, token]
        assert entry.chosen == pytest.approx(float(expected), abs=1e-4)
    for done in (5, 6, 7, 8):  # as after a crash
        resumed = run(engine, replace(request, output_ids=output.token_ids[:done]))[0]
        assert resumed.logprobs == output.logprobs[done:]


@pytest.mark.parametrize(
    ("case", "without", "older"),
    [
        (
            "gemma",
            ["layer_types", "_sliding_window_pattern", "tie_word_embeddings"],
            {"rope_theta": 900, "rope_local_base_freq": 70, "sliding_window_pattern": 2}
            | {"rope_scaling": {"rope_type": "linear", "factor": 8}},
        ),
        ("phi-4-mini", [], {"rope_scaling": LONG | {"type": "su"}, "partial_rotary_factor": 0.75}),
        ("pythia", [], {"rotary_pct": 0.5, "rotary_emb_base": 300}),
        ("qwen2 with a window", ["layer_types"], {}),
        ("smollm3", ["no_rope_layers", "layer_types"], {}),
    ],
)
def test_configs_of_older_releases(tmp_path, case, without, older):
    save_family(tmp_path, case)
    rewrite_config(tmp_path, ["rope_parameters", *without], **older)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_matches_transformers(tmp_path, model)


@pytest.mark.parametrize("dtype", ["auto", "int8"])
def test_gemma_s_values_may_pass_float16(tmp_path, dtype):
    model = save_family(tmp_path, "gemma")
    for layer in model.model.layers:
        layer.input_layernorm.weight.data *= 1e6
    model.save_pretrained(tmp_path)
    engine = open_engine(tmp_path, dtype=dtype)
    weights = engine.runner.decoder.kernels.weights
    assert (weights.attention_bits, weights.dtype.name) == (16, "bfloat16")
    output = run(engine, Request(0, [5, 6, 7], 1, SamplingParams(temperature=0, logprobs=0)))[0]
    expected = float(reference_logprobs(model, [5, 6, 7])[-1].max())
    assert output.logprobs[0].chosen == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize(
    ("case", "setting", "key"),
    [
        ("gemma", {"final_logit_softcapping": 30}, None),
        ("gemma", {"use_bidirectional_attention": True}, None),
        ("gemma", {"layer_types": ["chunked_attention"] * 3}, None),
        ("gemma", {"model_type": "gemma2"}, None),
        ("granite 4", {"layer_types": ["attention", "mamba"]}, None),
        ("granite 4", {"num_local_experts": 4}, None),
        ("granite with experts", {"num_experts_per_tok": 8}, None),
        ("qwen3 with experts", {"num_local_experts": 513}, None),
        ("mistral", {"sliding_window": 0}, None),
        ("phi-4-mini", {"rope_scaling": LONG | {"type": "longrope"}}, "short_factor"),
        ("smollm3", {"no_rope_layers": [1]}, None),
    ],
)
def test_the_rest_is_refused_by_name(tmp_path, case, setting, key):
    save_family(tmp_path, case)
    rewrite_config(tmp_path, **setting)
    with pytest.raises(CheckpointError, match=f"`{key or next(iter(setting))}`"):
        DecoderCheckpoint.open(tmp_path)
