"""Ollama's API, by its Python package and by requests in the shapes that other clients send."""

import json
import math
import time
from datetime import datetime

import ollama
import pytest

from pipit_server.rest.dialects.ollama.requests import ChatBody, ModelBody
from pipit_server.service.generate.conversation import read_chat
from tests.support.servers import serving, wait_until
from tests.support.tool_models import (
    ANSWER,
    THOUGHT,
    WEATHER,
    function,
    save_agent,
    save_reciter,
)

ASK = [{"role": "user", "content": "Is it raining?"}]
GREEDY = {"temperature": 0, "num_predict": 8}
OSLO = {"name": "weather", "arguments": {"city": "Oslo"}}
CALLED = {"role": "assistant", "content": "", "tool_calls": [{"function": OSLO}]}
FIM = "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"


def client_of(server):
    return ollama.Client(server.url, headers={"authorization": "Bearer key"}, trust_env=False)


def lines(server, path, body):
    response = server.http.post(path, json=body)
    assert response.headers["content-type"] == "application/x-ndjson", response.text
    assert response.text.endswith("}\n")
    found = [json.loads(line) for line in response.text.split("\n")[:-1]]
    assert [line["done"] for line in found] == [False] * (len(found) - 1) + [True]
    return found


def joined(found, field="content"):
    return "".join(line["message"].get(field, "") for line in found)


def calls_in(found):
    return [call for line in found for call in line["message"].get("tool_calls", [])]


@pytest.fixture(scope="module")
def on_demand(tmp_path_factory, gpt2_folder, tiny_folder):
    """It starts with `kept`, and offers `Agent` and `coder`."""
    folder = tmp_path_factory.mktemp("offered")
    save_agent(folder / "Agent", gpt2_folder)
    save_reciter(folder / "coder", gpt2_folder, "built-in", "", [FIM[:2], (FIM[2], "a + b")])
    tables = [f'[models.{name}]\nsource = "{folder / name}"\n' for name in ("Agent", "coder")]
    (folder / "pipit.toml").write_text("".join(tables))
    flags = "--on-demand", "--config", folder / "pipit.toml", "--threads", 1
    empty_cache = {"HF_HUB_CACHE": str(folder / "hub")}
    with serving(f"kept={tiny_folder}", *flags, environment=empty_cache) as server:
        yield server
        assert "Traceback" not in server.log


def loaded(server):
    return {model.model: model for model in client_of(server).ps().models}


def test_a_chat_is_the_native_one(server):
    client, messages = client_of(server), [{"role": "user", "content": "Say “привет, 世界”."}]
    options = {"seed": 3, "temperature": 1.2, "top_k": 5, "stop": ["zzz"]}
    native = server.generate(
        model="smol", messages=messages, max_tokens=8, repetition_penalty=1.1, logprobs=1, **options
    )
    options |= {"num_predict": 8, "repeat_penalty": 1.1}
    whole = client.chat("smol", messages, options=options, logprobs=True, top_logprobs=1)
    assert (whole.message.content, whole.done_reason) == (native["text"], native["finish_reason"])
    assert [x.logprob for x in whole.logprobs] == [x["logprob"] for x in native["logprobs"]]
    assert whole.prompt_eval_count == native["usage"]["prompt_tokens"]
    assert whole.eval_count == native["usage"]["completion_tokens"]
    assert 0 < whole.prompt_eval_duration + whole.eval_duration < whole.total_duration
    *parts, last = client.chat("smol", messages, options=options, stream=True)
    assert "".join(part.message.content for part in parts) == native["text"]
    assert (last.done, last.message.content) == (True, "")
    assert (
        client.generate("smol", messages[0]["content"], options=options).response == native["text"]
    )


def test_a_prompt_goes_through_the_template_only_if_it_can(server):
    client, prompt = client_of(server), "Hello, my name is"

    def native(**fields):
        return server.generate(temperature=0, max_tokens=8, **fields)["text"]

    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": prompt}]
    for name, extras, expected in [
        ("smol", {"system": "Be brief."}, native(model="smol", messages=chat)),
        ("smol", {"raw": True}, native(model="smol", prompt=prompt)),
        ("gpt2", {}, " John. I'm a writer, and"),
    ]:
        assert client.generate(name, prompt, options=GREEDY, **extras).response == expected


def test_a_reply_may_fill_the_context(server):
    for limit in (-1, -2, 4096):
        options = {"num_predict": limit, "temperature": 0}
        reply = client_of(server).generate("tiny", " a" * 950, options=options)
        assert (reply.eval_count, reply.done_reason) == (1024 - 950, "length")


def test_format(server):
    client = client_of(server)
    schema = {"properties": {"city": {"enum": ["東京"]}}, "required": ["city"], "type": "object"}
    assert json.loads(client.chat("smol", ASK, format=schema).message.content) == {"city": "東京"}
    assert client.chat("smol", ASK, format="json", options=GREEDY).message.content[0] == "{"


def test_the_assistants_last_turn_is_continued(server):
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    chat.append({"role": "assistant", "content": "The capital of France is"})
    assert client_of(server).chat("smol", chat, options=GREEDY).message.content == " Paris."


def test_a_conversation_by_context_is_refused_and_not_forgotten(server):
    client = client_of(server)
    first = client.generate("smol", "I am Ada.", options=GREEDY)
    with pytest.raises(ollama.ResponseError, match="whole conversation to /api/chat"):
        client.generate("smol", "Who am I?", context=first.context)


def test_tools_and_thinking(agents):
    client = client_of(agents)
    message = client.chat("agent", ASK, tools=[WEATHER]).message
    assert (message.thinking, message.tool_calls[0].function.model_dump()) == (THOUGHT, OSLO)
    result = {"role": "tool", "tool_name": "weather", "content": "rain"}
    assert client.chat("agent", [*ASK, message, result], tools=[WEATHER]).message.content == ANSWER
    assert client.chat("agent", ASK, tools=[WEATHER], think=False).message.thinking is None
    assert client.generate("agent", "Well?", think="high").thinking == THOUGHT


def test_a_function_with_a_union_as_a_tool(agents):
    def weather(city: str, days: int | str | None = None):
        """Says whether it rains."""

    # A schema that cannot be used is refused before the reply begins.
    reply = client_of(agents).chat("agent", ASK, tools=[weather], options=GREEDY)
    assert reply.message.thinking == THOUGHT


def test_a_call_that_is_cut_short_is_left_out(agents):
    def chat(limit):
        options = {"temperature": 0, "num_predict": limit}
        return client_of(agents).chat("agent", ASK, tools=[WEATHER], options=options)

    for limit in range(1, chat(-1).eval_count):
        reply = chat(limit)
        calls = [call.function.model_dump() for call in reply.message.tool_calls or []]
        assert reply.done_reason == "length" and calls in ([], [OSLO])


@pytest.mark.parametrize(
    ("marks", "order"),
    [
        ([{}, {}], ["weather", "time"]),
        ([{"tool_name": "time"}, {"tool_name": "weather"}], ["time", "weather"]),
        ([{"tool_call_id": "b"}, {"tool_call_id": "unknown"}], ["time", "weather"]),
    ],
)
def test_each_result_finds_its_call(marks, order):
    calls = [{"id": "a", "function": OSLO}, {"id": "b", "function": {"name": "time"}}]
    results = [{"role": "tool", "content": "?"} | mark for mark in marks]
    body = {"messages": [*ASK, {"role": "assistant", "tool_calls": calls}, *results]}
    turns = read_chat(ChatBody.parse(body).translate(body), lambda: None).turns
    assert [turn.answers.name for turn in turns[2:]] == order


def test_embeddings(encoders):
    client, texts = client_of(encoders), ["A bird.", "Птица поёт.", "It rained. " * 400]
    native = encoders.post("/embed", {"model": "minilm", "inputs": texts, "truncate": True})
    assert client.embed("minilm", texts).embeddings == native
    assert client.embeddings("minilm:latest", texts[1]).embedding == native[1]
    [short] = client.embed("minilm", texts[0], dimensions=8).embeddings
    assert (len(short), math.hypot(*short)) == (8, pytest.approx(1))
    assert client.embed("minilm", []).embeddings == []
    assert client.show("minilm").capabilities == ["embedding"]
    assert [model.model for model in client.list().models] == ["minilm:latest", "tiny:latest"]
    with pytest.raises(ollama.ResponseError, match=r"input\[2\]"):
        client.embed("minilm", texts, truncate=False)


@pytest.mark.parametrize(
    ("address", "body", "status", "cause"),
    [
        ("POST /api/chat", {"model": "llama3:8b", "messages": ASK}, 404, "llama3:8b"),
        ("POST /api/show", {"model": "smol:8b"}, 404, "smol:8b"),
        ("POST /models/gpt2/api/show", {"model": "smol"}, 400, "the URL names gpt2"),
        ("POST /api/chat", {"model": "gpt2", "messages": ASK}, 400, "no chat template"),
        ("POST /api/chat", {"messages": [ASK[0] | {"images": ["AA=="]}]}, 400, "`images`"),
        ("POST /api/generate", {"model": "smol", "prompt": "a", "suffix": "b"}, 400, "`suffix`"),
        ("POST /api/generate", {"model": "gpt2", "prompt": "a", "system": "b"}, 400, "`system`"),
        ("POST /api/generate", {"prompt": " a" * 2000}, 400, "context of 1024"),
        ("POST /api/generate", {"prompt": "a", "format": "yaml"}, 400, "`format`"),
        ("POST /api/generate", {"prompt": "a", "options": {"top_p": 2}}, 400, "`options.top_p`"),
        ("POST /api/generate", {"model": "gpt2", "keep_alive": "soon"}, 400, "`keep_alive`"),
        ("POST /api/embed", {"model": "gpt2", "input": "a"}, 400, "embedding model"),
        ("POST /api/pull", {"model": "gpt2"}, 403, "pipit pull"),
        ("POST /api/create", {"model": "mine"}, 403, "--config"),
        ("POST /api/copy", {"source": "gpt2", "destination": "b"}, 403, "NAME=ID"),
        ("POST /api/push", {"model": "gpt2"}, 403, "hf upload"),
        ("DELETE /api/delete", {"model": "gpt2"}, 403, "hf cache rm"),
        ("POST /api/me", {}, 404, "/docs lists the routes"),
    ],
)
def test_errors(server, address, body, status, cause):
    response = server.http.request(*address.split(), json=body)
    assert response.status_code == status and cause in response.json()["error"]


def test_an_error_in_a_stream_is_a_line(server):
    body = {"model": "scripted", "prompt": "!" + " a" * 13, "options": {"temperature": 0}}
    text = server.http.post("/api/generate", json=body).text
    assert "not finite" in json.loads(text.splitlines()[-1])["error"]


def test_a_missing_key(agents):
    with pytest.raises(ollama.ResponseError, match="key") as refusal:
        ollama.Client(agents.url, trust_env=False).list()
    assert refusal.value.status_code == 401


@pytest.mark.parametrize(
    ("given", "seconds"),
    [(0, 0), ("0", 0), ("0s", 0), (1.5, 1.5), ("300s", 300), ("1h2m3.5s", 3723.5), ("20ms", 0.02)]
    + [(forever, math.inf) for forever in (-1, "-1", "-1s", "-5m", 1e300, "9999999h")],
)
def test_durations(given, seconds):
    assert ModelBody.parse({"keep_alive": given}).idle_seconds == seconds


def test_loading_and_unloading(on_demand):
    client = client_of(on_demand)

    def seconds_left():
        return loaded(on_demand)["coder:latest"].expires_at.timestamp() - time.time()

    assert client.generate("coder", keep_alive=0).done_reason == "unload"
    wait_until(lambda: "coder:latest" not in loaded(on_demand))
    loads = on_demand.metric("model_load_duration_seconds_count", model="coder")
    assert client.show("coder").capabilities == ["completion", "tools", "insert"]
    assert client.chat("coder", [], keep_alive=0).done_reason == "unload"
    assert on_demand.metric("model_load_duration_seconds_count", model="coder") == loads
    assert client.generate("coder", keep_alive="1h").done_reason == "load"
    wait_until(lambda: 3000 < seconds_left() <= 3600)
    for size in (512, 2048, 100_000):
        client.chat("coder", ASK, options={"num_ctx": size}, keep_alive=-1)
    assert seconds_left() > 1e9 and loaded(on_demand)["coder:latest"].size > 0
    assert on_demand.metric("model_load_duration_seconds_count", model="coder") == loads + 1
    assert client.generate("coder", "a", suffix="b", keep_alive=0).response == "a + b"
    wait_until(lambda: "coder:latest" not in loaded(on_demand))
    assert client.generate("coder", "a", suffix="b").load_duration > 0


def test_a_model_that_was_named_at_the_start_stays(on_demand):
    client = client_of(on_demand)
    assert client.generate("kept", keep_alive=0).done_reason == "load"
    client.generate("kept", "a", keep_alive=0, options=GREEDY)
    assert client.generate("kept", "a", options=GREEDY).load_duration == 0
    assert "kept:latest" in loaded(on_demand)


def test_names(on_demand):
    for name in ("Agent", "agent", "AGENT:latest"):
        assert on_demand.post("/api/show", {"model": name})["model"] == "Agent:latest"
    for name in ("", ":latest", "Agent:1b"):
        assert on_demand.http.post("/api/show", json={"model": name}).status_code == 404


def test_the_ollama_command(agents):
    """It sends every field, with those that are not set empty."""
    assert agents.http.head("/").status_code == 200
    empty = {"system": "", "template": "", "options": None}
    for names in ({"model": "agent", "name": ""}, {"model": "", "name": "agent"}):
        assert "tools" in agents.post("/api/show", names | empty)["capabilities"]
    body = empty | {"model": "agent", "prompt": "Well?", "suffix": "", "format": "", "think": True}
    found = lines(agents, "/api/generate", body)
    assert "".join(line.get("thinking", "") for line in found) == THOUGHT


def test_copilot(on_demand):
    """It wants a recent version, shows every model, and then chats in OpenAI's dialect."""
    version = on_demand.http.get("/api/version").json()["version"]
    assert tuple(map(int, version.split("."))) >= (0, 6, 4)
    names = [model["model"] for model in on_demand.http.get("/api/tags").json()["models"]]
    assert names == ["kept:latest", "Agent:latest", "coder:latest"]
    shown = [on_demand.post("/api/show", {"model": name}) for name in names]
    assert ["tools" in model["capabilities"] for model in shown] == [False, True, True]
    facts = shown[1]["model_info"]
    assert facts[f"{facts['general.architecture']}.context_length"] == 1024
    body = {"model": names[1], "messages": ASK, "tools": [WEATHER]}
    assert on_demand.post("/v1/chat/completions", body)["choices"][0]["message"]["tool_calls"]


def test_continue(on_demand):
    """It shows by `name`, reads the template for `.Suffix`, and asks for more than fits."""
    shown = on_demand.post("/api/show", {"name": "coder"})
    assert ".Suffix" in shown["template"] and shown["parameters"].split() == ["num_ctx", "1024"]
    assert ".Suffix" not in on_demand.post("/api/show", {"name": "agent"})["template"]
    options = {"temperature": 0.01, "num_predict": 4096, "num_ctx": 8192, "stop": [*FIM, "\n\n"]}
    body = {"model": "coder", "prompt": "return ", "suffix": "\n", "raw": True, "keep_alive": 1800}
    found = lines(on_demand, "/api/generate", body | {"options": options})
    assert "".join(line["response"] for line in found) == "a + b"


def test_zed(agents):
    """It sends nulls, and cannot read a reply in which a field is missing or of another type."""
    for model in agents.http.get("/api/tags").json()["models"]:
        texts = [model["details"][key] for key in ("format", "family", "parameter_size")]
        texts += [model["details"]["quantization_level"], model["modified_at"], model["digest"][11]]
        assert {type(text) for text in texts} == {str} and type(model["size"]) is int
    options = dict.fromkeys(("num_predict", "stop", "top_p")) | {
        "num_ctx": 4096,
        "temperature": 1.0,
    }
    past = {"role": "assistant", "content": "Hello.", "tool_calls": None, "thinking": None}
    body = {"model": "agent:latest", "stream": True, "keep_alive": -1, "think": None}
    body |= {"options": options, "messages": [*ASK, past, *ASK]}
    tools = [WEATHER | {"function": WEATHER["function"] | {"description": None}}]
    found = lines(agents, "/api/chat", body | {"tools": tools})
    for line in found:
        assert line["message"]["role"] == "assistant" and type(line["message"]["content"]) is str
        assert line["model"] == "agent:latest" and datetime.fromisoformat(line["created_at"]).tzinfo
    [call] = calls_in(found)
    assert call["id"] and call["function"] == OSLO | {"index": 0}
    assert joined(found, "thinking") == THOUGHT


def test_home_assistant(agents):
    """It streams with tools, and a result has neither an id nor a name."""
    body = {"model": "agent", "tools": [WEATHER, function("lights")], "think": False}
    body |= {"keep_alive": "-1s", "options": {"num_ctx": 8192}}
    result = {"role": "tool", "content": '{"rain": true}'}
    found = lines(agents, "/api/chat", body | {"messages": [*ASK, CALLED, result]})
    assert (joined(found), calls_in(found), found[-1]["done_reason"]) == (ANSWER, [], "stop")


def test_open_webui(agents):
    """It joins `tags` and `ps` by name, adds fields of its own, and answers calls by their ids."""
    offered, running = (agents.http.get(f"/api/{path}").json()["models"] for path in ("tags", "ps"))
    assert [x["model"] for x in offered] == [x["model"] for x in running]
    assert datetime.fromisoformat(running[0]["expires_at"]).timestamp() > time.time()
    body = {"model": offered[0]["model"], "tools": [WEATHER], "metadata": {"chat_id": "c"}}
    body["options"] = {"function_calling": "native", "num_keep": 24, "repeat_last_n": 64}
    [call] = calls_in(lines(agents, "/api/chat", body | {"messages": ASK}))
    past = CALLED | {"tool_calls": [{"index": 0, "id": call["id"], "function": OSLO}]}
    result = {"role": "tool", "content": "rain", "tool_call_id": call["id"]}
    assert joined(lines(agents, "/api/chat", body | {"messages": [*ASK, past, result]})) == ANSWER
