"""Adapters saved by PEFT, against PEFT's own unmerged forward pass."""

import peft
import pytest
import torch
import transformers

from pipit_model.checkpoint.decoders import DecoderCheckpoint
from pipit_model.checkpoint.errors import CheckpointError
from tests.support.references import assert_matches_transformers
from tests.support.tiny_models import save_tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def save_adapter(folder, family, **settings):
    save_tiny_model(folder / "base", family)
    base = transformers.AutoModelForCausalLM.from_pretrained(folder / "base")
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=6, **settings)).eval()
    generator = torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn(parameter.shape, generator=generator) * 0.1
    model.save_pretrained(folder / "adapter")
    return model


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {"target_modules": "all-linear"}),
        ("gpt2", {"target_modules": ["c_attn", "wte"], "bias": "all"}),
        ("gpt2", {"target_modules": ["c_fc"], "modules_to_save": ["lm_head"]}),
        ("llama", {"target_modules": "all-linear", "use_rslora": True}),
        ("llama", {"target_modules": ["v_proj", "lm_head", "embed_tokens"]}),
        ("qwen2", {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 20}}),
    ],
    ids=str,
)
def test_an_adapter_is_merged_into_its_base(tmp_path, family, settings):
    model = save_adapter(tmp_path, family, **settings)
    assert_matches_transformers(tmp_path / "adapter", model)
    versions = {DecoderCheckpoint.open(tmp_path / name).version() for name in ("base", "adapter")}
    assert len(versions) == 2


def test_dora_is_refused_by_name(tmp_path):
    save_adapter(tmp_path, "llama", use_dora=True)
    with pytest.raises(CheckpointError, match="use_dora"):
        DecoderCheckpoint.open(tmp_path / "adapter")


def test_an_adapter_for_another_base(tmp_path):
    save_adapter(tmp_path, "llama")
    save_tiny_model(tmp_path / "base", "llama", head_dim=8)
    with pytest.raises(CheckpointError, match=r"q_proj.*do not fit"):
        DecoderCheckpoint.open(tmp_path / "adapter")
