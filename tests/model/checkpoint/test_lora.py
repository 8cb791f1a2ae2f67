"""Adapters saved by PEFT, against PEFT's own unmerged forward pass."""

import json
import re
import shutil

import pytest

from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.checkpoint.tensors import fingerprint
from pipit_model.decoders.checkpoint import DecoderCheckpoint
from pipit_server import LanguageModel
from pipit_server.cli.main import main
from tests.support.producers import save_adapter
from tests.support.references import assert_matches_transformers
from tests.support.tiny_models import save_tiny_model


def save_with_base(folder, family, tied=None, **settings):
    save_tiny_model(
        folder / "base", family, **{} if tied is None else {"tie_word_embeddings": tied}
    )
    return save_adapter(folder / "adapter", folder / "base", **settings)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {"target_modules": "all-linear"}),
        ("gpt2", {"target_modules": ["c_attn", "wte"], "bias": "all"}),
        ("gpt2", {"target_modules": ["c_fc"], "modules_to_save": ["lm_head"]}),
        ("llama", {"target_modules": "all-linear", "use_rslora": True}),
        ("llama", {"target_modules": ["v_proj", "lm_head", "embed_tokens"]}),
        ("qwen2", {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 20}}),
        ("phi3", {"target_modules": "all-linear"}),
        ("gpt_neox", {"target_modules": "all-linear"}),
        ("gpt_neox", {"target_modules": ["query_key_value", "embed_in"]}),
        ("gemma3_text", {"target_modules": ["k_proj", "down_proj", "embed_tokens"]}),
        ("granite", {"target_modules": "all-linear"}),
        ("granitemoe", {"target_modules": ["q_proj", "o_proj"]}),
    ],
    ids=str,
)
def test_an_adapter_matches_peft(tmp_path, family, settings):
    model = save_with_base(tmp_path, family, **settings)
    assert_matches_transformers(tmp_path / "adapter", model)
    versions = {
        fingerprint(DecoderCheckpoint.open(tmp_path / name).files) for name in ("base", "adapter")
    }
    assert len(versions) == 2
    is_merged = bool(re.search("wte|embed|lm_head", str(settings)))
    assert (DecoderCheckpoint.open(tmp_path / "adapter").pairs is None) == is_merged


def test_dora_is_refused_by_name(tmp_path):
    save_with_base(tmp_path, "llama", use_dora=True)
    with pytest.raises(CheckpointError, match="use_dora"):
        DecoderCheckpoint.open(tmp_path / "adapter")


def test_an_adapter_for_another_base(tmp_path):
    save_with_base(tmp_path, "llama")
    save_tiny_model(tmp_path / "base", "llama", head_dim=8)
    with pytest.raises(CheckpointError, match=r"q_proj.*do not fit"):
        DecoderCheckpoint.open(tmp_path / "adapter")


@pytest.mark.parametrize(
    ("family", "tied", "settings"),
    [
        ("gpt2", True, {}),
        ("gpt2", True, {"target_modules": ["c_attn", "wte"]}),
        ("llama", False, {}),
        ("llama", False, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("llama", False, {"target_modules": ["embed_tokens", "lm_head"]}),
        ("qwen3", True, {"modules_to_save": ["embed_tokens"]}),
        ("qwen3", True, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("qwen3", True, {"target_modules": ["q_proj", "lm_head"]}),
    ],
    ids=str,
)
def test_an_adapter_trained_with_added_tokens(tmp_path, family, tied, settings):
    model = save_with_base(tmp_path, family, tied, vocab_size=302, **settings)
    assert_matches_transformers(tmp_path / "adapter", model, [300, 5, 301, 7])


def test_a_resized_head_that_was_not_saved_is_refused(tmp_path):
    save_with_base(tmp_path, "llama", vocab_size=301, target_modules=["embed_tokens"])
    with pytest.raises(CheckpointError, match="must hold both if tokens were added"):
        DecoderCheckpoint.open(tmp_path / "adapter")


@pytest.mark.parametrize("start", [False, "gaussian", "eva", "orthogonal", "mica", "nora"])
def test_starts_that_leave_the_base_alone(tmp_path, start):
    model = save_with_base(tmp_path, "llama", init_lora_weights=start)
    assert_matches_transformers(tmp_path / "adapter", model)


def test_any_other_start_is_refused(tmp_path):
    save_with_base(tmp_path, "llama", init_lora_weights="pissa")
    path = tmp_path / "adapter/adapter_config.json"
    for start in ("pissa", "pissa_niter_4", "olora", "corda", "loftq", "lora_ga", "astra", "next"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"init_lora_weights": start}))
        with pytest.raises(CheckpointError, match=f"`init_lora_weights` is '{start}'"):
            DecoderCheckpoint.open(tmp_path / "adapter")


@pytest.mark.parametrize("trouble", ["moved", "bitsandbytes"])
def test_another_base_can_be_named(tmp_path, gpt2_folder, trouble):
    save_with_base(tmp_path, "llama")
    adapter, base, original = (tmp_path / name for name in ("adapter", "base", "original"))

    def reply(source, **flags):
        model = LanguageModel(source, threads=1, tokenizer=gpt2_folder, **flags)
        return model.generate([[5, 6, 7]], seed=1, max_tokens=9, progress=False)[0].token_ids

    expected = reply(adapter)
    base.rename(original)
    if trouble == "bitsandbytes":
        config = json.loads((shutil.copytree(original, base) / "config.json").read_text())
        config["quantization_config"] = {"quant_method": "bitsandbytes"}
        (base / "config.json").write_text(json.dumps(config))
    with pytest.raises(CheckpointError, match="name the original model with --base"):
        reply(adapter)
    assert reply(adapter, base=original) == expected != reply(original, base=original)
    assert main(["inspect", str(adapter), "--base", str(original)]) == 0
