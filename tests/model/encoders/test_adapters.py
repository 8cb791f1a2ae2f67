"""LoRA adapters of encoders and of classification heads, against PEFT."""

import json
import warnings
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from PIL import Image
from sentence_transformers import SentenceTransformer

from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.kernels.selection import choose_kernels
from pipit_server import Classifier, Encoder
from pipit_server.kinds import open_checkpoint
from tests.support.encoder_networks import outputs
from tests.support.mock_hub import mock_hub
from tests.support.tiny_encoders import randomise, save_tiny_encoder

TEXTS = ["A pipit is a small bird of open country.", "It sings."]
CAT = Path(__file__).parents[3] / "docs/samples/cat.jpg"
_TAGGER = {"task_type": "TOKEN_CLS", "bias": "all", "target_modules": ["query", "dense"]}
TEXT_HEAD, TOKEN_HEAD = "AutoModelForSequenceClassification", "AutoModelForTokenClassification"


def train(model):
    torch.manual_seed(1)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn(parameter.shape) * 0.2
    return model.eval()


def save_adapter(folder, model, **settings):
    settings = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings
    with warnings.catch_warnings(action="ignore"):
        model = train(peft.get_peft_model(model, peft.LoraConfig(**settings)))
        model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("family", "base_head", "head", "settings"),
    [
        ("bert", "AutoModel", TEXT_HEAD, {"task_type": "SEQ_CLS"}),
        ("bert", "AutoModelForMaskedLM", TOKEN_HEAD, _TAGGER),
        ("bert", TEXT_HEAD, TEXT_HEAD, {"target_modules": ["query", "word_embeddings"]}),
        ("bert", "AutoModelForMaskedLM", "AutoModel", {"target_modules": ["value"]}),
    ]
    + [
        pytest.param(*case, marks=pytest.mark.slow)
        for case in [
            ("distilbert", "AutoModelForMaskedLM", TEXT_HEAD, {"task_type": "SEQ_CLS"}),
            ("roberta", "AutoModelForMaskedLM", TEXT_HEAD, {"task_type": "SEQ_CLS"}),
            ("modernbert", "AutoModelForMaskedLM", TEXT_HEAD, {"task_type": "SEQ_CLS"}),
            ("nomic_bert", "AutoModel", "AutoModel", {"task_type": "FEATURE_EXTRACTION"}),
            ("gemma3_text", "AutoModel", "AutoModel", {"task_type": "FEATURE_EXTRACTION"}),
            ("llama", "AutoModelForCausalLM", TEXT_HEAD, {"task_type": "SEQ_CLS"}),
        ]
    ],
)
def test_outputs_are_pefts(tmp_path, family, base_head, head, settings):
    labels = {"num_labels": 3} if base_head == head else {}
    _, tokenizer = save_tiny_encoder(base := tmp_path / "base", family, base_head, **labels)
    model = getattr(transformers, head).from_pretrained(base, num_labels=3)
    model = save_adapter(folder := tmp_path / "adapter", model, **settings)
    with torch.no_grad():
        found = [model(**tokenizer(text, return_tensors="pt"))[0] for text in TEXTS]
    expected = torch.cat([x.mean(1) if head == "AutoModel" else x.flatten(0, -2) for x in found])
    kinds = {"AutoModel": "embedding", TEXT_HEAD: "text-classifier", TOKEN_HEAD: "token-classifier"}
    assert open_checkpoint(str(folder))[1].kind == kinds[head]
    actual = outputs(folder, TEXTS, choose_kernels(torch.device("cpu"), "float32", 1), 100)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_labels_are_named_by_a_config_beside_the_adapter(tmp_path):
    save_tiny_encoder(base := tmp_path / "base", "bert", TEXT_HEAD, id2label={0: "no", 1: "yes"})
    names = {0: "wren", 1: "lark", 2: "pipit"}
    model = getattr(transformers, TEXT_HEAD).from_pretrained(
        base, id2label=names, ignore_mismatched_sizes=True
    )
    save_adapter(folder := tmp_path / "adapter", model, task_type="SEQ_CLS")
    assert open_checkpoint(str(folder))[1].labels == ("LABEL_0", "LABEL_1", "LABEL_2")
    model.config.save_pretrained(folder)
    assert open_checkpoint(str(folder))[1].labels == ("wren", "lark", "pipit")
    (folder / "config.json").write_text(json.dumps({"id2label": ["a", "b"]}))
    with pytest.raises(CheckpointError, match=r"adapter/config\.json: `id2label` .* 3 labels"):
        open_checkpoint(str(folder))


def test_the_manuals_way_to_keep_the_labels(tmp_path):
    save_tiny_encoder(base := tmp_path / "base", "bert")
    model = getattr(transformers, TEXT_HEAD).from_pretrained(base, id2label={0: "ham", 1: "spam"})
    model = save_adapter(tmp_path / "adapter", model, task_type="SEQ_CLS")
    model.config.save_pretrained(tmp_path / "adapter")
    assert Encoder(tmp_path / "adapter").classify_texts("a")[0].label in ("ham", "spam")


@pytest.mark.slow
@pytest.mark.parametrize("task", ["SEQ_CLS", "FEATURE_EXTRACTION"])
def test_an_adapter_and_its_base_come_from_the_hub(tmp_path, task):
    save_tiny_encoder(base := tmp_path / "base", "bert")
    head = TEXT_HEAD if task == "SEQ_CLS" else "AutoModel"
    model = getattr(transformers, head).from_pretrained(base, id2label={0: "ham", 1: "spam"})
    model = save_adapter(folder := tmp_path / "adapter", model, task_type=task)
    model.config.save_pretrained(folder)
    expected = open_checkpoint(str(folder))[1]
    config = folder / "adapter_config.json"
    config.write_text(config.read_text().replace(str(base), "org/base"))
    with mock_hub(tmp_path / "home") as hub:
        hub.publish("org/base", base)
        hub.publish("org/adapter", folder)
        found = open_checkpoint("org/adapter")[1]
        hub.requests.clear()
        assert open_checkpoint("org/adapter")[1] == found and not hub.requests
    assert (found.kind, found.labels) == (expected.kind, expected.labels)
    assert found.tokenizer_folder.is_relative_to(hub.cache / "models--org--base")


def test_a_head_that_was_not_saved_is_refused(tmp_path):
    save_tiny_encoder(base := tmp_path / "base", "bert")
    model = getattr(transformers, TEXT_HEAD).from_pretrained(base)
    save_adapter(tmp_path / "adapter", model, target_modules=["query"])
    with pytest.raises(CheckpointError, match=r"lack the tensor `classifier\.weight`"):
        open_checkpoint(str(tmp_path / "adapter"))


def test_an_adapter_that_sentence_transformers_saved(tmp_path):
    save_tiny_encoder(tmp_path / "base", "bert")
    model = SentenceTransformer(str(tmp_path / "base"))
    model[1].pooling_mode = "max"
    model.add_adapter(peft.LoraConfig(task_type="FEATURE_EXTRACTION", r=4))
    train(model).save_pretrained(str(tmp_path / "adapter"))
    found = Encoder(tmp_path / "adapter", dtype="float32").embed(TEXTS, normalize=False)
    np.testing.assert_allclose(found.vectors, model.encode(TEXTS), atol=1e-4)


def test_a_vit(tmp_path):
    sizes = {"hidden_size": 24, "num_attention_heads": 2, "intermediate_size": 40, "patch_size": 8}
    config = transformers.ViTConfig(image_size=32, num_hidden_layers=2, **sizes)
    processor = transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})
    for part in (randomise(transformers.ViTModel(config)), processor):
        part.save_pretrained(tmp_path / "base")
    model = transformers.ViTForImageClassification.from_pretrained(tmp_path / "base", num_labels=4)
    model = save_adapter(tmp_path / "adapter", model, modules_to_save=["classifier"])
    expected = model(**processor(Image.open(CAT), return_tensors="pt")).logits.detach()
    [result] = Classifier(tmp_path / "adapter", dtype="float32").classify(CAT, logits=True)
    np.testing.assert_allclose(result.logits, expected[0], atol=1e-4)
