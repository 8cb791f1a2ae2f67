"""Folders as sentence-transformers saves them, against that library."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from pipit_client import InvalidRequest
from pipit_model.checkpoint.errors import CheckpointError
from pipit_server import Encoder
from pipit_server.cli.main import main
from tests.support.encoder_cases import TEXTS
from tests.support.tiny_encoders import randomise, save_tiny_encoder

MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


@pytest.fixture(scope="module")
def body(tmp_path_factory):
    save_tiny_encoder(folder := tmp_path_factory.mktemp("body"))
    return str(folder)


@pytest.fixture(scope="module")
def saved(tmp_path_factory, body):
    steps = [
        modules.Pooling(24, MODES[::-1], include_prompt=False),
        modules.Dense(6 * 24, 20, use_residual=True),
        modules.Normalize(),
        modules.Dropout(),
        modules.LayerNorm(20),
        modules.Dense(20, 20, False, torch.nn.GELU(), use_residual=True),
    ]
    prompts = {"query": "Find this: ", "document": ""}
    chain = [modules.Transformer(body, max_seq_length=50), *map(randomise, steps)]
    model = SentenceTransformer(modules=chain, prompts=prompts, default_prompt_name="query")
    model.save(str(folder := tmp_path_factory.mktemp("saved")), create_model_card=False)
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


def change(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def assert_as_the_library(folder, texts=TEXTS, **options):
    expected = SentenceTransformer(str(folder)).encode(texts, **options)
    found = Encoder(folder, dtype="float32", truncate=True).embed(texts, normalize=False, **options)
    np.testing.assert_allclose(found.vectors, expected, atol=1e-4)


@pytest.mark.parametrize("prompt_name", [None, "document"])
def test_the_whole_chain(saved, prompt_name):
    assert_as_the_library(saved, prompt_name=prompt_name)


@pytest.mark.slow
def test_the_older_form_of_each_file(folder):
    flags = dict.fromkeys(("pooling_mode_max_tokens", "pooling_mode_cls_token"), True)
    flags |= {"word_embedding_dimension": 24, "pooling_mode_mean_tokens": False}
    (folder / "1_Pooling/config.json").write_text(json.dumps(flags))
    listed = [("", "Transformer"), ("1_Pooling", "Pooling"), ("absent", "Normalize")]
    chain = [
        {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for at, (path, kind) in enumerate(listed)
    ]
    (folder / "modules.json").write_text(json.dumps(chain))
    (folder / "sentence_bert_config.json").write_text(
        '{"max_seq_length": 9, "do_lower_case": true}'
    )
    change(folder / "tokenizer_config.json", do_lower_case=False, truncation_side="left")
    change(folder / "config_sentence_transformers.json", truncate_dim=30)
    assert_as_the_library(folder)


@pytest.mark.slow
def test_a_decoder_as_the_body(tmp_path):
    save_tiny_encoder(tmp_path / "body", "llama")
    chain = [
        modules.Transformer(str(tmp_path / "body")),
        modules.Pooling(24, ("lasttoken", "mean")),
    ]
    SentenceTransformer(modules=chain).save(str(tmp_path / "model"), create_model_card=False)
    assert_as_the_library(tmp_path / "model", list(filter(None, TEXTS)))
    with pytest.raises(InvalidRequest, match=r"`texts\[1\]`: it has no tokens"):
        Encoder(tmp_path / "model").embed(TEXTS)


@pytest.mark.slow
@pytest.mark.parametrize("is_a_chain", [False, True])
def test_cross_encoders(tmp_path, body, is_a_chain):
    if is_a_chain:
        last = modules.Dense(24, 1, activation_function=None, module_output_name="scores")
        model = CrossEncoder(modules=[modules.Transformer(body), modules.Pooling(24, "cls"), last])
    else:
        model = CrossEncoder(body, num_labels=1)
    model.save(str(tmp_path), create_model_card=False)
    expected = CrossEncoder(str(tmp_path)).predict([("Why?", text) for text in TEXTS])
    scores = {
        own.index: own.score
        for own in Encoder(tmp_path, dtype="float32", truncate=True).rerank("Why?", TEXTS)
    }
    assert [scores[at] for at in range(len(TEXTS))] == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        ("modules.json", 'dropout.Dropout"', 'router.Router"', "Router"),
        ("modules.json", '"1_Pooling"', '"../1_Pooling"', "beside this file"),
        ("modules.json", '"path"', '"place"', "each with a `type` and a `path`"),
        ("1_Pooling/config.json", '"cls"', '"median"', "`pooling_mode`"),
        ("2_Dense/config.json", "Tanh", "Mish", "`activation_function`"),
        ("sentence_bert_config.json", "feature-extraction", "fill-mask", "`transformer_task`"),
        ("config_sentence_transformers.json", 'name": "query"', 'name": "q"', "`default_prompt"),
    ],
)
def test_a_chain_is_run_whole_or_refused(folder, file, old, new, cause):
    (folder / file).write_text((folder / file).read_text().replace(old, new))
    with pytest.raises(CheckpointError, match=cause):
        Encoder(folder)


@pytest.mark.slow
def test_a_vector_that_is_not_finite_is_named_and_harms_no_other(folder):
    clean, weights = Encoder(folder).embed(["a", "b"]), load_file(folder / "model.safetensors")
    weights = {name: value.clone() for name, value in weights.items()}
    weights["embeddings.word_embeddings.weight"][4743] = torch.nan  # bird
    save_file(weights, folder / "model.safetensors")
    model = Encoder(folder)
    with pytest.raises(InvalidRequest, match=r"`texts\[1\]`: it makes model overflow"):
        model.embed(["a", "bird", "b"])
    assert np.array_equal(model.embed(["a", "b"]).vectors, clean.vectors)


@pytest.mark.slow
def test_inspect_shows_the_chain(saved, capsys):
    assert main(["inspect", str(saved)]) == 0
    assert "cls pooling, Dense, Normalize, LayerNorm, Dense" in capsys.readouterr().out
