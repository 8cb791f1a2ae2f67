"""What Gemma 4 has beyond the cases of test_families.py."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.decoders.checkpoint import DecoderCheckpoint
from pipit_model.kernels.formats import FORMATS
from pipit_model.kernels.sampling import SamplingParams
from pipit_server.engine.decoder.messages import Request
from tests.support.engines import open_engine, run
from tests.support.families import GEMMA4, rewrite_config, save_family
from tests.support.producers import save_adapter
from tests.support.references import assert_matches_transformers
from tests.support.tiny_models import reference_logprobs, save_tiny_model

PROMPT = [(7 * n) % 300 for n in range(50)]


def test_a_checkpoint_as_google_publishes_it(tmp_path):
    """Nested, with `global_head_dim`, and with key weights even in the layers that share."""
    model = save_family(tmp_path, "gemma 4")
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["model.layers.4.self_attn.k_proj.weight"] = torch.ones(64, 48)
    nested = {name.replace("model.", "model.language_model.", 1): t for name, t in tensors.items()}
    nested["model.audio_tower.layers.0.norm_out.weight"] = torch.ones(8)
    save_file(nested, tmp_path / "model.safetensors")
    rewrite_config(tmp_path, ["per_layer_config"], global_head_dim=32)
    text = json.loads((tmp_path / "config.json").read_text())
    outer = {"model_type": "gemma4", "architectures": ["Gemma4ForConditionalGeneration"]}
    (tmp_path / "config.json").write_text(json.dumps(outer | {"text_config": text}))
    assert_matches_transformers(tmp_path, model)

    checkpoint = DecoderCheckpoint.open(tmp_path)
    assert checkpoint.parameters == model.num_parameters() + 5  # its `layer_scalar`s are buffers
    assert checkpoint.spec.kv_bytes_per_token(FORMATS["float16"].kv_bytes) == 2 * 4 * (16 + 32 + 16)


@pytest.mark.parametrize("dtype", FORMATS)
def test_every_format_is_close_and_has_the_same_bits_in_any_batch(tmp_path, dtype):
    """With a vocabulary that is large enough for the short head, which must cap its logits too."""
    sizes = {"vocab_size": 4100, "vocab_size_per_layer_input": 4100}
    model = save_tiny_model(tmp_path, "gemma4_text", **GEMMA4 | sizes)
    requests = [
        Request(n, PROMPT[n:], 12, SamplingParams(seed=n, temperature=0.3, top_k=5 * n, logprobs=0))
        for n in range(3)
    ]
    crowd = run(open_engine(tmp_path, dtype=dtype, step_tokens=17), *requests)
    engine = open_engine(tmp_path, dtype=dtype)
    assert crowd == {request.id: run(engine, request)[request.id] for request in requests}
    tokens = crowd[0].token_ids
    expected = reference_logprobs(model, PROMPT + tokens[:-1])[-12:][range(12), tokens]
    error = (torch.tensor([entry.chosen for entry in crowd[0].logprobs]) - expected).abs().mean()
    assert error < {"float32": 1e-5, "int8": 0.05, "int4": 0.3}.get(dtype, 0.01)


def test_an_adapter_stays_with_its_rows_when_only_the_sampled_ones_go_on(tmp_path):
    save_family(tmp_path / "base", "gemma 4")
    targets = ["q_proj", "v_proj", "down_proj", "per_layer_input_gate", "per_layer_projection"]
    model = save_adapter(tmp_path / "adapter", tmp_path / "base", target_modules=targets)
    greedy = SamplingParams(temperature=0, logprobs=0)
    engine = open_engine(tmp_path / "adapter", dtype="float32")
    outputs = run(engine, Request(1, PROMPT[:9], 1, greedy, model=1), Request(0, PROMPT, 1, greedy))
    expected = float(reference_logprobs(model, PROMPT)[-1].max())
    assert outputs[0].logprobs[0].chosen == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "setting",
    [
        {"enable_moe_block": True},
        {"attention_k_eq_v": True},
        {"use_bidirectional_attention": "all"},
        {"hidden_size_per_layer_input": 0},
        {"vocab_size_per_layer_input": 299},
        {"num_kv_shared_layers": 4},
        {"num_kv_shared_layers": "2"},
        {"per_layer_config": {"1": {"sliding_window": 3}}},
        {"per_layer_config": {"1": {"head_dim": 32}}},
    ],
    ids=str,
)
def test_the_rest_is_refused_by_name_before_the_download(tmp_path, setting):
    sizes = {"hidden_size": 48, "intermediate_size": 72, "vocab_size": 300}
    config = {"model_type": "gemma4_text", **GEMMA4, **sizes, **setting}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(CheckpointError, match=f"`{next(iter(setting))}`"):
        DecoderCheckpoint.screen(tmp_path)
