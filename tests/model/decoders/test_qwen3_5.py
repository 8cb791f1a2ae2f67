"""What Qwen3.5 needs beyond the cases in test_families.py and test_nested.py."""

import json

import peft
import pytest
import torch

from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.decoders.checkpoint import DecoderCheckpoint
from pipit_model.encoders.checkpoint import EncoderCheckpoint
from tests.support.families import save_family
from tests.support.references import assert_matches_transformers


def rewrite(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def test_an_adapter_of_every_matrix_shares_its_base(tmp_path):
    model = save_family(tmp_path / "base", "qwen3.5")
    model.name_or_path = str(tmp_path / "base")
    torch.manual_seed(0)
    settings = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(model, settings)
    adapted.save_pretrained(tmp_path / "adapter")
    assert DecoderCheckpoint.open(tmp_path / "adapter").pairs
    assert_matches_transformers(tmp_path / "adapter", adapted)


def test_the_interval_stands_in_for_the_layer_types(tmp_path):
    model = save_family(tmp_path, "qwen3.5")
    rewrite(tmp_path, layer_types=None, full_attention_interval=3)
    assert_matches_transformers(tmp_path, model)


@pytest.mark.parametrize(
    "setting",
    [
        {"layer_types": ["linear_attention"] * 3},
        {"layer_types": ["sliding_attention", "linear_attention", "full_attention"]},
        {"linear_num_key_heads": 3},
        {"num_hidden_layers": 2_000_000_000},
        {"hidden_act": "gelu"},
        {"attention_bias": True},
        {"model_type": "qwen3_5_moe_text"},
    ],
    ids=str,
)
def test_the_rest_is_refused_by_name_before_the_download(tmp_path, setting):
    save_family(tmp_path, "qwen3.5")
    DecoderCheckpoint.screen(tmp_path)
    rewrite(tmp_path, **setting)
    with pytest.raises(CheckpointError, match=f"`{next(iter(setting))}`"):
        DecoderCheckpoint.screen(tmp_path)


def test_it_is_refused_as_a_classifier(tmp_path):
    save_family(tmp_path, "qwen3.5")
    rewrite(tmp_path, architectures=["Qwen3_5TextForSequenceClassification"])
    with pytest.raises(CheckpointError, match="without recurrent layers"):
        EncoderCheckpoint.screen(tmp_path)
