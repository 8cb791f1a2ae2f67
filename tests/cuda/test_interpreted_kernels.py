"""Every Triton kernel against the reference, under Triton's interpreter."""

import pytest
import torch

from pipit_model.kernels.formats import BFLOAT16, FLOAT16, FLOAT32, FORMATS, INT8
from pipit_model.kernels.sampling import SamplingParams
from pipit_server.engine.decoder.messages import Request
from tests.cuda import interpreter
from tests.support import encoder_networks, expert_cases, sampling_cases
from tests.support import kernel_cases as cases
from tests.support.engines import open_engine, run
from tests.support.families import save_family
from tests.support.tiny_encoders import save_tiny_encoder
from tests.support.tiny_models import reference_logprobs

pytestmark = pytest.mark.slow

# The 16-bit kernels round the operands of their products, and the reference does not.
TOLERANCE = {FLOAT32: 2e-5, FLOAT16: 1e-2, BFLOAT16: 8e-2}
TOLERANCE[INT8] = TOLERANCE[FLOAT16]  # which it is widened to


@pytest.fixture(params=interpreter.DTYPES)
def check(request, interpreted):
    dtype = FORMATS[request.param]
    return lambda case, *rest: interpreted(interpreter.check, case, dtype, TOLERANCE[dtype], *rest)


@pytest.fixture
def check_sampler(interpreted):
    return lambda case, *rest: interpreted(interpreter.check, case, FLOAT32, *rest)


def test_linear(check):
    for shape in [(1, 1, 1), (16, 300, 17), (17, 130, 33), (65, 20, 40)]:
        check(cases.check_linear, *shape)


def test_linear_with_large_tiles(interpreted):
    interpreted(interpreter.check, interpreter.linear_with_large_tiles, FLOAT16, 1e-2)


@pytest.mark.parametrize("activation", [None, "gelu_tanh", "gelu", "relu", "silu", "tanh"])
def test_epilogues(check, activation):
    for fused in (False, True):
        check(cases.check_linear, 7, 40, 21, activation, fused)


@pytest.mark.parametrize("activation", ["gelu_tanh", "gelu", "relu", "silu"])
def test_activations_over_their_whole_range(interpreted, activation):
    x = torch.cat([torch.linspace(-12, 12, 123), torch.tensor([-1e10, -200, 200, 1e10, torch.nan])])
    results = interpreted(interpreter.activations_of, x, activation)
    torch.testing.assert_close(*results, rtol=1e-6, atol=2e-6, equal_nan=True)


def test_a_step_may_sample_nothing(interpreted):
    assert interpreted(interpreter.empty_batch_shapes) == ((0, 8), (0, 5))


def test_embed(check):
    check(cases.check_embed, 130, 37)
    check(cases.check_embed, 9, 300)


@pytest.mark.parametrize("kind", ["layer", "rms"])
def test_norm(check, kind):
    for width in (2, 17, 768):
        check(cases.check_norm, kind, 2, width)


def test_rotate_and_store(check):
    check(cases.check_rotate_and_store, 3, 3, 7, False, False)
    check(cases.check_rotate_and_store, 4, 1, 64, True, False)
    check(cases.check_rotate_and_store, 6, 2, 10, True, True)
    check(cases.check_rotate_and_store, 2, 1, 16, True, True, 3)


def test_adapters(check):
    check(cases.check_adapters)


def test_experts(check):
    check(expert_cases.check_experts, 5, 37, 21, 3, 2)


def test_attention_in_a_window(check, interpreted):
    check(interpreter.attention, [(0, 23), (299, 300), (125, 151)], 2, 1, 24, 5)
    arguments = (FLOAT16, 1e-2, [(1152, 1153), (127, 128)], 3, 1, 80, 300)
    interpreted(interpreter.check, interpreter.split_attention, *arguments)


def test_prefill_attention_mixed_with_decode(check):
    check(interpreter.attention, [(0, 23), (16, 17), (125, 131)], 6, 2, 24)


def test_decode_attention_around_the_edges_of_pages(check):
    check(interpreter.attention, [(end - 1, end) for end in (1, 15, 16, 17, 128, 129)], 2, 1, 7)


def test_long_decode_attention_is_split_and_merged(interpreted):
    arguments = (FLOAT16, 1e-2, [(1152, 1153), (127, 128)], 3, 1, 80)
    interpreted(interpreter.check, interpreter.split_attention, *arguments)


def test_fixed_order_attention_is_the_same_however_a_sequence_is_cut(interpreted):
    prefill = interpreted(interpreter.fixed_order_attention, [(120, 134)])
    in_company = interpreted(interpreter.fixed_order_attention, [(125, 134), (1, 3)])
    assert torch.equal(in_company[:9], prefill[5:])


@pytest.mark.parametrize(
    ("vocab", "rows", "masked", "ties"),
    [(2, 6, False, False), (17, 16, True, True), (300, 24, False, True), (9000, 16, True, False)],
)
def test_sampling(check_sampler, vocab, rows, masked, ties):
    check_sampler(sampling_cases.check_sampling, vocab, rows, vocab // 16, masked, ties)


def test_bad_rows_fail_alone(check_sampler):
    check_sampler(sampling_cases.check_bad_rows_fail_alone)


def test_several_draws_of_one_sequence(check_sampler):
    check_sampler(sampling_cases.check_several_draws_of_one_sequence)


@pytest.mark.parametrize(
    ("family", "dtype", "tolerance"), [("gpt2", "float32", 1e-4), ("qwen3", "float16", 3e-2)]
)
def test_a_tiny_model_generates_the_reference_tokens(interpreted, models, family, dtype, tolerance):
    folder, model = models[family]
    requests = [
        Request(0, list(range(5, 20)), 3, SamplingParams(temperature=0, logprobs=0)),
        Request(1, [7, 8], 2, SamplingParams(seed=3, top_p=0.9, logprobs=0)),
    ]
    outputs = interpreted(interpreter.generate, folder, FORMATS[dtype], requests)
    expected = run(open_engine(folder, dtype=dtype), *requests)
    for request in requests:
        tokens = outputs[request.id].token_ids
        assert tokens == expected[request.id].token_ids
        table = reference_logprobs(model, request.prompt_ids + tokens[:-1])[-len(tokens) :]
        chosen = [entry.chosen for entry in outputs[request.id].logprobs]
        assert chosen == pytest.approx(table[range(len(tokens)), tokens].tolist(), abs=tolerance)


def test_self_attention(check):
    check(cases.check_self_attention)


@pytest.mark.parametrize("family", ["bert", "modernbert", "llama"])
def test_whole_encoders(check, family, tmp_path):
    save_tiny_encoder(tmp_path, family, "AutoModelForSequenceClassification")
    check(encoder_networks.check_network, tmp_path)


@pytest.mark.parametrize("case", ["gemma", "gemma 4", "phi-4-mini", "granite", "pythia"])
def test_the_further_families_on_graphs(interpreted, tmp_path, case):
    save_family(tmp_path, case)
    request = Request(0, list(range(5, 44)), 4, SamplingParams(temperature=0))  # outgrows LongRoPE
    outputs = interpreted(interpreter.generate, tmp_path, FLOAT32, [request])
    assert outputs == run(open_engine(tmp_path, dtype="float32"), request)
