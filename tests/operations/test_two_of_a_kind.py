"""With two models of one kind, a caller gets the one that it had reason to expect, or an error."""

import base64
import io
import json
import shutil
from pathlib import Path

import pytest
import transformers
from PIL import Image

from pipit_client import Client, InvalidRequest, ModelNotFound
from pipit_proto.v1 import inference_pb2 as pb
from pipit_server.cli.main import main
from tests.support.encoder_cases import REAL_ENCODERS
from tests.support.producers import tiny_tokenizer
from tests.support.servers import serving
from tests.support.tiny_encoders import save_tiny_encoder
from tests.support.tiny_models import save_tiny_model
from tests.support.tool_models import save_babbler

pytestmark = pytest.mark.slow

CNN = Path(__file__).parents[1] / "model/classifiers/data/version-1/cnn"
ASK = [{"role": "user", "content": "Hi"}]
ROW = [0] * 64
# By the model that is their default. Each model has a twin, whose name ends in 2.
REQUESTS = {
    "text": [
        ("/generate", {"prompt": "a", "max_tokens": 1}),
        ("/generate", {"messages": ASK, "max_tokens": 1}),
        ("/generate", {"inputs": "a", "parameters": {"max_new_tokens": 1}}),
        ("/generate_stream", {"inputs": "a", "parameters": {"max_new_tokens": 1}}),
        ("/", {"inputs": "a", "parameters": {"max_new_tokens": 1}}),
        ("/tokenize", {"prompt": "a"}),
        ("/tokenize", {"messages": ASK}),
        ("/tokenize", {"inputs": "a", "parameters": {"truncate": 5}}),
        ("/detokenize", {"tokens": [5]}),
        ("/v1/completions", {"prompt": [5], "max_tokens": 1}),
        ("/v1/chat/completions", {"messages": ASK, "max_tokens": 1, "stream": True}),
        ("/v1/responses", {"input": "a", "max_output_tokens": 1}),
        ("/v1/messages", {"messages": ASK, "max_tokens": 1}),
        ("/v1/messages/count_tokens", {"messages": ASK}),
    ],
    "vectors": [
        ("/embed", {"inputs": "a"}),
        ("/", {"inputs": ["a"]}),
        ("/v1/embeddings", {"input": "a"}),
        ("/v1/embed", {"texts": ["a"]}),
        ("/v2/embed", {"texts": ["a"]}),
    ],
    "ranks": [
        ("/rerank", {"query": "a", "texts": ["b"]}),
        ("/v1/rerank", {"query": "a", "documents": ["b"]}),
        ("/v2/rerank", {"query": "a", "documents": ["b"]}),
    ],
    "labels": [
        ("/predict", {"inputs": "a"}),
        ("/classify", {"texts": ["a"]}),
        ("/classify", {"inputs": "a"}),
        ("/", {"inputs": ["a"], "parameters": {}}),
    ],
    "rows": [("/classify", {"features": [ROW]})],
    "pictures": [("/classify", {"images": ["PICTURE"]}), ("/", {"inputs": "PICTURE"})],
}


@pytest.fixture(scope="module")
def sources(tmp_path_factory, gpt2_folder):
    folder = tmp_path_factory.mktemp("twins")
    save_babbler(folder / "text", gpt2_folder, "built-in")
    save_tiny_model(folder / "text2", n_positions=256)
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    tokenizer.save_pretrained(folder / "text2")
    head = "AutoModelForSequenceClassification"
    for twin, layers in (("", 1), ("2", 2)):
        save_tiny_encoder(folder / f"vectors{twin}", num_hidden_layers=layers)
        for name, labels in (("ranks", 1), ("labels", 2)):
            sizes = {"num_labels": labels, "num_hidden_layers": layers}
            save_tiny_encoder(folder / f"{name}{twin}", head=head, **sizes)
        shutil.copytree(CNN, folder / f"pictures{twin}")
    names = [name + twin for name in REQUESTS for twin in ("", "2")]
    return {name: "digits" if "rows" in name else str(folder / name) for name in names}


@pytest.fixture(scope="module")
def twins(sources):
    models = (f"{name}={source}" for name, source in sources.items())
    flags = "--threads", 1, "--api-key", "key", "--admin-key", "admin"
    with serving(*models, *flags) as server:
        server.http.headers["authorization"] = "Bearer key"
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def admin(twins, sources):
    """Whatever a test changes is put back."""
    with Client(twins.url, api_key="admin") as client:
        yield client
        loaded = {model.name: model.source for model in client.models()}
        for name in loaded.keys() - sources.keys():
            client.unload_model(name)
        for name, source in sources.items():
            if loaded.get(name) != source:
                client.load_model(name, source)


def answering(server, path, body):
    """The model that answered, or else the status."""
    picture = io.BytesIO()
    Image.new("RGB", (8, 8)).save(picture, "PNG")
    content = json.dumps(body).replace("PICTURE", base64.b64encode(picture.getvalue()).decode())
    response = server.http.post(path, content=content)
    return response.headers["x-pipit-model"] if response.is_success else response.status_code


@pytest.mark.parametrize("name", REQUESTS)
def test_a_default_never_passes_to_another_model(twins, admin, sources, name):
    def answers():
        return [answering(twins, path, body) for path, body in REQUESTS[name]]

    count = len(REQUESTS[name])
    assert answers() == [name] * count
    admin.unload_model(name)
    assert answers() == [404] * count
    admin.load_model(name, sources[name])
    assert answers() == [name] * count
    assert [model.name for model in admin.models()] == list(sources)


@pytest.mark.parametrize("name", REQUESTS)
def test_the_url_names_a_model_on_every_route(twins, name):
    twin = f"{name}2"
    for path, body in REQUESTS[name]:
        for url in (f"/models/{twin}{path}", f"{path}?model={twin}"):
            assert answering(twins, url, body) == twin, url
            assert answering(twins, url, body | {"model": twin}) == twin, url
            assert answering(twins, url, body | {"model": name}) in (400, 422), url
        assert answering(twins, path, body | {"model": twin}) == twin, path
        assert answering(twins, f"/models/nobody{path}", body) == 404, path


def test_what_else_is_under_a_models_path(twins, sources):
    get = twins.http.get
    assert [card["id"] for card in get("/models/text2/v1/models").json()["data"]] == ["text2"]
    assert answering(twins, "/models/vectors2", {"inputs": "a"}) == "vectors2"
    assert answering(twins, f"/models/{sources['vectors2']}/embed", {"inputs": "a"}) == "vectors2"
    with Client(f"{twins.url}/models/vectors2", api_key="key") as client:
        assert (
            [model.name for model in client.models()] == [client.embed("a").model] == ["vectors2"]
        )
    assert get("/models/text/metrics").status_code == 404
    assert twins.http.delete("/models/text/admin/models/text").status_code == 404
    assert get("/models/text/v1/models", headers={"authorization": ""}).status_code == 401


def test_tokenizer_info_needs_a_model_where_tokenizers_differ(twins, admin, sources):
    refusal = twins.http.get("/tokenizer_info")
    assert refusal.status_code == 400
    assert "/models/NAME/v1/completions" in refusal.json()["error"]["message"]
    reference = transformers.AutoTokenizer.from_pretrained(sources["text2"])
    info = twins.http.get("/models/text2/tokenizer_info").json()
    assert info["eos_token"] == reference.eos_token
    ids = twins.post("/models/text2/tokenize", {"prompt": "the pipit"})["tokens"]
    assert ids == reference.encode("the pipit")
    admin.load_model("text2", sources["text"])
    assert twins.http.get("/tokenizer_info").headers["x-pipit-model"] == "text"


def test_over_grpc(twins, admin):
    key = [("authorization", "Bearer key")]
    _, call = twins.stub.Embed.with_call(pb.EmbedRequest(texts=["a"]), metadata=key)
    assert dict(call.trailing_metadata())["x-pipit-model"] == "vectors"
    with Client(f"grpc://{twins.grpc_address}", api_key="key") as client:
        for name, calls in {
            "text": [
                lambda: client.generate("a"),
                lambda: list(client.stream(ASK)),
                lambda: client.tokenize("a"),
                lambda: client.detokenize([5]),
            ],
            "vectors": [lambda: client.embed("a")],
            "ranks": [lambda: client.rerank("a", ["b"])],
            "labels": [lambda: client.classify_texts("a")],
            "rows": [lambda: client.classify(ROW)],
        }.items():
            admin.unload_model(name)
            for ask in calls:
                with pytest.raises(ModelNotFound, match=f"^{name} was the default model"):
                    ask()


def test_a_name_that_is_not_ascii_is_escaped_in_the_header(twins, admin):
    admin.load_model("chiffré", "digits")
    assert answering(twins, "/models/chiffré/classify", {"features": ROW}) == "chiffr%C3%A9"
    with Client(f"grpc://{twins.grpc_address}", api_key="key") as client:
        assert client.classify(ROW, model="chiffré")[0].model == "chiffré"


def test_a_model_may_have_the_name_that_tgis_clients_send(twins, admin, sources):
    body = {"model": "dummy", "messages": ASK, "max_tokens": 1}
    assert answering(twins, "/v1/chat/completions", body) == "text"
    assert answering(twins, "/models/text2/v1/chat/completions", body) == "text2"
    admin.load_model("dummy", sources["text2"])
    assert answering(twins, "/v1/chat/completions", body) == "dummy"


def test_a_hub_id_does_not_pass_to_another_revision(admin):
    hub_id = REAL_ENCODERS["minilm"]
    admin.load_model("old", f"{hub_id}@main")
    admin.load_model("new", hub_id)
    assert admin.embed("a", model=hub_id).model == "old"
    admin.unload_model("old")
    with pytest.raises(ModelNotFound):
        admin.embed("a", model=hub_id)
    admin.load_model("again", f"{hub_id}@main")
    assert admin.embed("a", model=hub_id).model == "again"


def test_a_chat_says_when_its_model_is_replaced(twins, admin, sources, monkeypatch, capsys):
    def messages(keeps_history):
        yield "Hi"
        assert "another model" not in capsys.readouterr().err
        admin.load_model("text", sources["text2"])
        yield "Hi"

    monkeypatch.setattr("pipit_server.cli.chat.conversation.read_messages", messages)
    assert not main(["chat", "--max-tokens", "2", "--url", twins.url, "--api-key", "key"])
    assert "[text is now another model" in capsys.readouterr().err


def test_rows_that_fit_no_model_are_told_why(admin):
    admin.unload_model("rows2")
    with pytest.raises(InvalidRequest, match=r"^rows: .*64.*; rows2: it is unloaded"):
        admin.classify([1, 2])


def test_commands_take_no_stand_in(twins, admin, monkeypatch, capsys):
    monkeypatch.setenv("PIPIT_API_KEY", "key")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Hi\n")))
    for name, command in {
        "text": ["chat", "--no-history"],
        "vectors": ["embed", "a"],
        "labels": ["classify", "--text", "a"],
    }.items():
        admin.unload_model(name)
        assert main([*command, "--url", twins.url]) == 1
        assert f"{name} was the default model" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "method", "command"),
    [
        ("vectors", "embed", ["embed", *"a" * 300]),
        ("labels", "classify_texts", ["classify", "--model", "labels", "--text", "a"]),
    ],
)
def test_a_job_stops_when_its_model_is_replaced(
    twins, admin, sources, monkeypatch, capsys, name, method, command
):
    usual = getattr(Client, method)

    def replacing_before_the_last(client, texts, **options):
        if len(texts) < 256:
            admin.load_model(name, sources[f"{name}2"])
        return usual(client, texts, **options)

    monkeypatch.setattr(Client, method, replacing_before_the_last)
    assert main([*command, "--url", twins.url, "--api-key", "key"]) == 1
    printed = capsys.readouterr()
    assert f"{name} was replaced while this ran" in printed.err
    assert len(printed.out.splitlines()) == (256 if method == "embed" else 0)


def test_the_admin_key_alone_lists_the_models(twins, monkeypatch, capsys):
    monkeypatch.delenv("PIPIT_API_KEY", raising=False)
    monkeypatch.setenv("PIPIT_ADMIN_KEY", "admin")
    assert not main(["models", "--url", twins.url])
    assert "vectors2" in capsys.readouterr().out
