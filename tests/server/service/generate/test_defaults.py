"""What a request gets for the sampling fields that it leaves out, and what its seed gives."""

import json
import shutil

import pytest

from pipit_model.checkpoint.errors import CheckpointError
from pipit_proto.v1 import inference_pb2 as pb
from pipit_server import LanguageModel
from tests.support.servers import TRANSPORTS, as_dict, serving
from tests.support.tool_models import save_babbler

NEUTRAL = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
NEUTRAL |= {"presence_penalty": 0, "frequency_penalty": 0}
FOR_CHATS = {"temperature": 0.7, "top_k": 20, "top_p": 0.8}
PUBLISHED = {"temperature": 0.3, "top_k": 30, "top_p": 0.9, "repetition_penalty": 1.3}
GENERATION_CONFIGS = {
    "silent": {"do_sample": True, "temperature": None},
    "published": PUBLISHED | {"do_sample": True},
    "partly": {"top_k": 64},
    "greedy": {"do_sample": False, "temperature": 0.6, "top_k": 5},
    "configured": PUBLISHED,
}
CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
PROMPT = {"prompt": "Hi"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, gpt2_folder):
    folder = tmp_path_factory.mktemp("defaults")
    save_babbler(folder / "model", gpt2_folder, "built-in")
    for name, settings in GENERATION_CONFIGS.items():
        shutil.copytree(folder / "model", folder / name)
        (folder / name / "generation_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture(scope="module")
def models(folder):
    (folder / "pipit.toml").write_text("[models.configured]\ntemperature = 2.0\n")
    sources = (folder / name for name in GENERATION_CONFIGS)
    with serving(*sources, "--config", folder / "pipit.toml", "--threads", 1) as server:
        yield server


def text(server, model, asked, transport="rest"):
    return server.generate(transport, model=model, seed=1, max_tokens=24, **asked)["text"]


@pytest.mark.parametrize(
    ("model", "for_prompts", "for_chats"),
    [
        ("silent", {}, FOR_CHATS),
        ("published", PUBLISHED, PUBLISHED),
        ("partly", {"top_k": 64}, {"top_k": 64}),
        ("greedy", *[{"temperature": 0, "top_k": 5}] * 2),
        ("configured", *[PUBLISHED | {"temperature": 2}] * 2),
    ],
)
def test_the_defaults_are_used_and_shown(models, model, for_prompts, for_chats):
    for asked, values in ((PROMPT, for_prompts), (CHAT, for_chats)):
        spelled_out = text(models, "silent", asked | NEUTRAL | values)
        assert {text(models, model, asked, transport) for transport in TRANSPORTS} == {spelled_out}
        assert (spelled_out == text(models, model, asked | NEUTRAL)) == (not values)
    over_grpc = as_dict(models.stub.ListModels(pb.ListModelsRequest()))
    for listing in (models.http.get("/info").json(), over_grpc):
        [shown] = (each for each in listing["models"] if each["name"] == model)
        assert shown["prompt_defaults"] == NEUTRAL | for_prompts
        assert shown["chat_defaults"] == NEUTRAL | for_chats


@pytest.mark.parametrize(
    ("model", "given", "rest"),
    [
        ("published", {"top_k": 0}, PUBLISHED),
        ("configured", {"temperature": 1}, PUBLISHED),
        ("greedy", {"temperature": 1}, {"top_k": 5}),
        ("silent", {"temperature": 1.5}, FOR_CHATS),
        ("silent", {"top_p": 1}, {"temperature": 0.7}),
        ("silent", {"min_p": 0.01}, {"temperature": 0.7}),
    ],
)
def test_a_request_that_sets_some_fields(models, model, given, rest):
    spelled_out = text(models, "silent", CHAT | NEUTRAL | rest | given)
    assert text(models, model, CHAT | given) == spelled_out


def test_no_dialect_puts_a_value_of_its_own_in_their_place(models):
    def post(path, **fields):
        return models.post(path, {"model": "published", "seed": 1} | fields)

    chat, prompt = (text(models, "published", asked) for asked in (CHAT, PROMPT))
    reply = post("/v1/chat/completions", max_tokens=24, **CHAT)
    assert reply["choices"][0]["message"]["content"] == chat
    assert post("/v1/messages", max_tokens=24, **CHAT)["content"][0]["text"] == chat
    reply = post("/v1/responses", max_output_tokens=24, input="Hi")
    assert reply["output"][0]["content"][0]["text"] == chat
    assert post("/v1/completions", max_tokens=24, **PROMPT)["choices"][0]["text"] == prompt
    parameters = {"do_sample": True, "seed": 1, "max_new_tokens": 24}
    reply = post("/generate", inputs="Hi", parameters=parameters)
    assert reply["generated_text"] == prompt


def test_openapi_gives_a_generated_client_no_default_to_send(models):
    operation = models.http.get("/openapi.json").json()["paths"]["/generate"]["post"]
    fields = operation["requestBody"]["content"]["application/json"]["schema"]["properties"]
    assert not [name for name in NEUTRAL if "default" in fields[name]]


def test_the_library_has_the_same_defaults_and_noise(models, folder):
    library = LanguageModel(folder / "published", threads=1)
    replies = library.generate(["Hi", CHAT["messages"]], seed=1, max_tokens=24, progress=False)
    served = [text(models, "published", asked) for asked in (PROMPT, CHAT)]
    assert [reply.text for reply in replies] == served


def test_a_published_value_that_cannot_be_used_is_named(folder, tmp_path):
    broken = shutil.copytree(folder / "model", tmp_path / "broken")
    (broken / "generation_config.json").write_text('{"top_p": 95}')
    with pytest.raises(CheckpointError, match=r"generation_config.json: `top_p` must .* is 95"):
        LanguageModel(broken)


def test_one_seed_gives_each_prompt_its_own_noise_and_the_reply_that_it_gets_alone(models):
    # So hot that only the noise decides.
    how = {"model": "silent", "temperature": 1e6, "max_tokens": 4}
    prompts = [f"Story {number}:" for number in range(8)]
    replies = models.generate(prompts=prompts, seed=7, **how)["results"]
    assert len({reply["text"] for reply in replies}) == len(prompts)
    assert {reply["seed"] for reply in replies} == {7}
    replies += models.generate(prompts=prompts, **how)["results"]
    for prompt, reply in zip(prompts * 2, replies, strict=True):
        alone = models.generate(prompt=prompt, seed=reply["seed"], **how)
        assert alone["token_ids"] == reply["token_ids"]
