"""The fields that other servers' clients send to an encoder are honoured, or refused by name."""

import pytest
from sentence_transformers import SentenceTransformer

from tests.support.servers import serving
from tests.support.tiny_encoders import save_tiny_encoder

TEXT = "A pipit is a small bird."
RANKING = {"query": "What do pipits eat?", "documents": ["It rained.", "Pipits eat insects."]}


@pytest.fixture(scope="module")
def prompted(tmp_path_factory):
    """A server of models with prefixes, and each of them in sentence-transformers."""
    root, references = tmp_path_factory.mktemp("prompted"), {}
    save_tiny_encoder(root / "body")
    for name, prompts, default in [
        ("both", {"query": "query: ", "passage": "passage: "}, "query"),
        ("queries", {"query": "Find this: "}, None),
    ]:
        model = SentenceTransformer(str(root / "body"), prompts=prompts)
        model.default_prompt_name = default
        model.save(str(root / name))
        references[name] = model
    with serving(root / "both", root / "queries", "--dtype", "float32", "--threads", 1) as server:
        yield server, references


@pytest.mark.parametrize(
    ("model", "input_type", "prefix"),
    [
        ("both", "query", "query: "),
        ("both", "search_query", "query: "),
        ("both", "document", "passage: "),
        ("both", "search_document", "passage: "),
        ("both", "passage", "passage: "),
        ("queries", "query", "Find this: "),
        ("queries", "document", ""),
    ],
)
def test_input_type_chooses_the_models_prefix(prompted, model, input_type, prefix):
    server, references = prompted
    wanted = references[model].encode(TEXT, prompt=prefix, normalize_embeddings=True)
    body = {"model": model, "input_type": input_type}
    [found] = server.post("/v1/embeddings", body | {"input": TEXT})["data"]
    assert found["embedding"] == pytest.approx(wanted, abs=1e-5)
    assert server.post("/embed", body | {"inputs": TEXT}) == [found["embedding"]]


def test_tokens_are_counted_with_the_prefix_that_the_model_reads(prompted):
    server, references = prompted
    encode = references["both"].tokenizer.encode
    reply = server.post("/tokenize", {"model": "both", "prompt": TEXT, "pieces": True})
    assert reply["tokens"] == encode(f"query: {TEXT}")
    assert [TEXT[own["start"] : own["end"]] for own in reply["pieces"][:4]] == ["", "", "", "A"]
    [found] = server.post("/tokenize?model=both", {"inputs": TEXT, "prompt_name": "passage"})
    assert [own["id"] for own in found] == encode(f"passage: {TEXT}")


def test_other_names_for_our_options(encoders):
    [wanted] = encoders.post("/embed", {"inputs": TEXT, "dimensions": 8, "normalize": False})
    theirs = {"output_dimension": 8, "normalized": False, "output_dtype": "float", "user": "me"}
    reply = encoders.post("/v1/embeddings", {"input": TEXT} | theirs)
    assert reply["data"][0]["embedding"] == wanted
    assert encoders.post("/", {"model": "minilm", "inputs": TEXT, "parameters": theirs}) == [wanted]
    [best] = encoders.post("/v1/rerank", RANKING | {"top_k": 1, "return_text": True})["results"]
    assert best["document"] == {"text": "Pipits eat insects."}
    [[label]] = encoders.post("/", {"model": "sst", "inputs": TEXT, "top_k": 1})
    assert label["label"] in ("POSITIVE", "NEGATIVE")
    sentences = {"source_sentence": TEXT, "sentences": ["It rained."]}
    [cosine] = encoders.post("/", {"inputs": sentences, "parameters": {"dimensions": 1}})
    assert abs(cosine) == 1


@pytest.mark.parametrize(
    ("path", "body", "name", "value"),
    [
        ("/v1/embeddings", {"input": TEXT}, "input_type", "query"),  # MiniLM has no prefixes
        ("/v1/embeddings", {"input": TEXT}, "input_type", "clustering"),
        ("/v1/embeddings", {"input": TEXT}, "task", "retrieval.query"),
        ("/v1/embeddings", {"input": TEXT}, "output_dtype", "int8"),
        ("/v1/embeddings", {"input": TEXT}, "truncate_prompt_tokens", 4),
        ("/v1/embeddings", {"input": TEXT}, "add_special_tokens", False),
        ("/embed", {"inputs": TEXT}, "encoding_format", "base64"),
        ("/predict", {"inputs": TEXT}, "use_activation", False),
        ("/rerank", {"query": "a", "texts": ["b"]}, "rank_fields", ["title"]),
        ("/v2/rerank", RANKING, "instruction", "Prefer birds."),
        ("/?model=sst", {"inputs": TEXT}, "parameters", {"candidate_labels": ["bird", "fish"]}),
        ("/?model=minilm", {"inputs": TEXT}, "parameters", {"aggregation_strategy": "first"}),
        ("/tokenize?model=tiny", {"inputs": TEXT}, "prompt_name", "query"),
        ("/tokenize?model=sst", {"inputs": TEXT}, "truncate", True),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(encoders, path, body, name, value):
    response = encoders.http.post(path, json=body | {name: value})
    assert response.status_code in (400, 422)
    assert f"`{next(iter(value)) if name == 'parameters' else name}`" in response.text
