"""The text of checkpoints that also hold a picture encoder, against transformers' whole model."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.decoders.checkpoint import DecoderCheckpoint
from tests.support.families import GEMMA
from tests.support.references import assert_matches_transformers
from tests.support.tiny_models import randomised, tiny_settings

SIGLIP = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
MROPE = {"rope_type": "default", "mrope_section": [4, 2, 2], "mrope_interleaved": True}
CASES = {
    "gemma3": (GEMMA, SIGLIP | {"num_hidden_layers": 1, "image_size": 32}),
    "qwen3_5": (
        tiny_settings("qwen3_5_text")
        | {"rope_parameters": MROPE | {"mrope_section": [1, 1, 0], "partial_rotary_factor": 0.25}},
        {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
        | {"out_hidden_size": 48, "num_position_embeddings": 4},
    ),
    "qwen3_vl": (
        {"rope_parameters": MROPE | {"rope_theta": 300.0}},
        {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
        | {"out_hidden_size": 48, "num_position_embeddings": 4, "deepstack_visual_indexes": [0]},
    ),
}


def save_nested(folder, family, **outer):
    text, vision = json.loads(json.dumps(CASES[family]))
    config = transformers.AutoConfig.for_model(
        family, text_config=tiny_settings(family) | text, vision_config=vision, **outer
    )
    model = randomised(transformers.AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(folder)
    return model


def write_config(folder, **values):
    (folder / "config.json").write_text(json.dumps(values))


@pytest.mark.parametrize("family", CASES)
@pytest.mark.parametrize("tied", [True, False])
def test_its_text_matches_transformers(tmp_path, family, tied):
    model = save_nested(tmp_path, family, tie_word_embeddings=tied)
    assert_matches_transformers(tmp_path, model)
    for_text = {*model.model.language_model.parameters(), *model.lm_head.parameters()}
    assert DecoderCheckpoint.open(tmp_path).parameters == sum(p.numel() for p in for_text)


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_both_ways_of_nesting_and_an_adapter_of_every_tower(tmp_path, prefix):
    model = save_nested(tmp_path / "base", "gemma3")
    weights = tmp_path / "base/model.safetensors"
    tensors = {
        prefix + name.partition("language_model.")[2].removeprefix("model.")
        if "language_model" in name
        else name: tensor
        for name, tensor in load_file(weights).items()
    }
    save_file(tensors, weights)
    model.name_or_path = str(tmp_path / "base")
    torch.manual_seed(0)
    settings = peft.LoraConfig(
        target_modules=["q_proj", "v_proj"],
        alpha_pattern={"language_model.layers.1.self_attn.v_proj": 30},
        init_lora_weights=False,
    )
    adapted = peft.get_peft_model(model, settings)
    adapted.save_pretrained(tmp_path / "adapter")
    assert_matches_transformers(tmp_path / "adapter", adapted)


def test_a_config_that_leaves_most_sizes_to_the_defaults_passes_before_the_download(tmp_path):
    """As Gemma 3 4B's does."""
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    outer = {"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"]}
    write_config(tmp_path, **outer, text_config=text)
    DecoderCheckpoint.screen(tmp_path)
    write_config(tmp_path, **outer, text_config=text, quantization_config={"bits": 4})
    with pytest.raises(CheckpointError, match="`quantization_config`"):
        DecoderCheckpoint.screen(tmp_path)
    write_config(tmp_path, **outer, text_config=[])
    with pytest.raises(CheckpointError, match="`text_config`"):
        DecoderCheckpoint.screen(tmp_path)


def test_the_outer_config_s_end_tokens_count(tmp_path):
    save_nested(tmp_path, "gemma3", eos_token_id=[1, 106])
    (tmp_path / "generation_config.json").unlink()
    assert DecoderCheckpoint.open(tmp_path).eos_token_ids == {1, 106}
