"""Every family on small random weights against transformers, and three real models."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer

from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.encoders.checkpoint import EncoderCheckpoint
from pipit_model.kernels.formats import FLOAT32, FORMATS
from pipit_model.kernels.reference import ReferenceKernels
from pipit_model.kernels.selection import choose_kernels
from pipit_server import Classifier, Encoder
from pipit_server.cli.main import main
from pipit_server.kinds import open_checkpoint
from tests.support.encoder_cases import LONG, REAL_ENCODERS, TEXTS
from tests.support.encoder_networks import outputs
from tests.support.tiny_encoders import TOKENIZERS, randomise, save_tiny_encoder

CPU, CLASSIFIES = torch.device("cpu"), "AutoModelForSequenceClassification"
CAT = Path(__file__).parents[3] / "docs/samples/cat.jpg"
PAIRS = [("A bird?", "Yes."), (LONG, "Short."), ("Short.", LONG), (LONG, LONG[9:]), ("a", "")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in TOKENIZERS),
        ("modernbert", {"classifier_pooling": "mean", "norm_bias": True, "mlp_bias": True}),
    ],
)
def test_logits_are_transformers_and_the_same_in_any_batch(tmp_path, family, settings):
    model, tokenizer = save_tiny_encoder(tmp_path, family, CLASSIFIES, num_labels=3, **settings)
    items = [text for text in TEXTS if tokenizer(text)["input_ids"]]
    items += [f"It ends in padding{tokenizer.pad_token}", tokenizer.pad_token * 2]
    items += PAIRS if tokenizer.sep_token else []
    encoded = (tokenizer([item], truncation=True, return_tensors="pt") for item in items)
    with torch.no_grad():
        expected = torch.cat([model(**own).logits for own in encoded])
    for kernels in (ReferenceKernels(CPU, FLOAT32), choose_kernels(CPU, "float32", 2)):
        torch.testing.assert_close(
            outputs(tmp_path, items, kernels, 100), expected, atol=1e-4, rtol=0
        )
    together = outputs(tmp_path, items, choose_kernels(CPU, "auto", 2), 77)
    assert torch.equal(
        together, outputs(tmp_path, items, choose_kernels(CPU, "auto", 1), 999, True)
    )


@pytest.mark.slow
@pytest.mark.parametrize("family", ["nomic_bert", "gemma3_text"])
def test_every_weight_format_is_near_and_the_same_in_any_batch(tmp_path, family):
    sizes = {"hidden_size": 64, "intermediate_size": 96}
    model, tokenizer = save_tiny_encoder(tmp_path, family, **sizes)
    texts = [text for text in TEXTS if text]
    encoded = (tokenizer(text, truncation=True, return_tensors="pt") for text in texts)
    expected = torch.cat([model(**text).last_hidden_state.mean(1).detach() for text in encoded])
    for dtype in ("auto", *FORMATS):
        encoder = Encoder(tmp_path, dtype=dtype, truncate=True, threads=1)
        vectors = encoder.embed(texts).vectors
        cosines = torch.cosine_similarity(torch.from_numpy(vectors), expected)
        assert cosines.min() > (0.98 if dtype in ("int8", "int4") else 0.999), dtype
        assert [encoder.embed(text).vectors[0].tolist() for text in texts] == vectors.tolist()


def test_a_config_with_only_nomics_keys(tmp_path):
    save_tiny_encoder(tmp_path, "nomic_bert", rope_parameters={"rope_theta": 500.0})
    kernels = choose_kernels(CPU, "float32", 1)
    expected = outputs(tmp_path, TEXTS, kernels, 100)
    config = {
        "model_type": "nomic_bert",
        "architectures": ["NomicBertModel"],
        "vocab_size": 30522,
        "n_embd": 24,
        "n_head": 2,
        "n_layer": 2,
        "n_inner": 40,
        "n_positions": 8192,
        "activation_function": "swiglu",
        "rotary_emb_base": 500,
        "rotary_scaling_factor": 2,
        "auto_map": {"AutoModel": "modeling_hf_nomic_bert.NomicBertModel"},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert torch.equal(outputs(tmp_path, TEXTS, kernels, 100), expected)
    assert EncoderCheckpoint.open(tmp_path).body.context_length == 2048


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "deberta-v2"},
        {"model_type": "electra", "type_vocab_size": 2, "architectures": ["ElectraModel"]},
    ],
)
def test_an_unknown_encoder_is_told_the_families_of_encoders(tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(CheckpointError, match="an encoder that Pipit implements: bert, distilbert"):
        open_checkpoint(str(tmp_path))


def test_an_old_checkpoint_without_a_chain_gives_the_mean(tmp_path):
    save_tiny_encoder(tmp_path, "bert", "AutoModelForMaskedLM")
    expected = SentenceTransformer(str(tmp_path)).encode(TEXTS)
    weights = load_file(tmp_path / "model.safetensors").items()
    old = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
    for new, spelling in old.items():
        weights = [(name.replace(new, spelling), value) for name, value in weights]
    save_file({name: value.clone() for name, value in weights}, tmp_path / "model.safetensors")
    found = Encoder(tmp_path, dtype="float32", truncate=True).embed(TEXTS, normalize=False)
    np.testing.assert_allclose(found.vectors, expected, atol=1e-4)
    assert found.truncated == [2]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "auto"])
def test_real_models(dtype):
    expected = SentenceTransformer(REAL_ENCODERS["minilm"]).encode(TEXTS)
    vectors = Encoder(REAL_ENCODERS["minilm"], dtype=dtype, truncate=True).embed(TEXTS).vectors
    assert (vectors * expected).sum(axis=1).min() >= 0.9999
    assert dtype == "auto" or abs(vectors - expected).max() <= 1e-4

    tolerance, query = 1e-4 if dtype == "float32" else 0.03, "Which bird is small?"
    logits = CrossEncoder(REAL_ENCODERS["marco"]).predict([(query, text) for text in TEXTS])
    ranking = Encoder(REAL_ENCODERS["marco"], dtype=dtype, truncate=True).rerank(
        query, TEXTS, raw_scores=True
    )
    assert [own.index for own in ranking] == list(np.argsort(-logits))
    assert [own.score for own in ranking] == pytest.approx(sorted(logits)[::-1], abs=tolerance)

    pipeline = transformers.pipeline("text-classification", REAL_ENCODERS["sst"])
    results = Encoder(REAL_ENCODERS["sst"], dtype=dtype, truncate=True).classify_texts(TEXTS)
    for result, wanted in zip(results, pipeline(TEXTS, truncation=True), strict=True):
        assert result.label == wanted["label"]
        assert result.score == pytest.approx(wanted["score"], abs=tolerance)


@pytest.mark.parametrize("settings", [{}, {"qkv_bias": False, "image_size": [36, 24]}])
def test_vit(tmp_path, settings, capsys):
    sizes = {"hidden_size": 24, "num_attention_heads": 2, "intermediate_size": 40, "patch_size": 8}
    own = sizes | {"image_size": [32, 32], "num_hidden_layers": 2, "num_labels": 5} | settings
    model = randomise(transformers.ViTForImageClassification(transformers.ViTConfig(**own)))
    size = dict(zip(("height", "width"), own["image_size"], strict=True))
    for part in (model, processor := transformers.ViTImageProcessorPil(size=size)):
        part.save_pretrained(tmp_path)
    pictures = [Image.open(CAT), Image.open(CAT).rotate(90), Image.new("RGB", (9, 70), "red")]
    expected = model(**processor(pictures, return_tensors="pt")).logits.detach()
    results = Classifier(tmp_path, dtype="float32").classify(pictures, logits=True)
    np.testing.assert_allclose([own.logits for own in results], expected, atol=1e-4)
    rounded = Classifier(tmp_path)
    alone = [rounded.classify(picture, logits=True)[0] for picture in pictures]
    assert rounded.classify(pictures, logits=True) == alone
    assert main(["inspect", str(tmp_path)]) == 0
    assert f"{model.num_parameters():,}" in capsys.readouterr().out


@pytest.mark.parametrize(
    "change",
    [
        {"model_type": "deberta-v2", "architectures": ["DebertaV2ForSequenceClassification"]},
        {"architectures": ["BertForQuestionAnswering"]},
        {"prenorm": True, "model_type": "nomic_bert"},
        {"moe_every_n_layers": 2, "model_type": "nomic_bert"},
        {"rotary_emb_fraction": 0.5, "model_type": "nomic_bert"},
        {"position_embedding_type": "relative_key"},
        {"auto_map": {"AutoModel": "modeling.JinaBertModel"}},
        {"is_decoder": True},
        {"hidden_act": "mish"},
        {"num_attention_heads": 5},
        {"quantization_config": {"bits": 4}},
        {"rope_scaling": {"rope_type": "yarn"}, "model_type": "modernbert"},
        {"is_causal": False, "model_type": "llama"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_what_would_be_computed_wrongly_is_refused_from_the_config(tmp_path, change):
    usual = {"model_type": "bert", "vocab_size": 9, "num_hidden_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(usual))
    EncoderCheckpoint.screen(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(usual | change))
    assert EncoderCheckpoint.recognises(tmp_path) == (change.get("model_type") != "llama")
    with pytest.raises(CheckpointError, match=f"`{next(iter(change))}`"):
        EncoderCheckpoint.screen(tmp_path)
