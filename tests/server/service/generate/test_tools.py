"""Calls are well formed, and the same by every transport and under any load."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from pipit_client import Client, InvalidRequest
from pipit_server import LanguageModel
from pipit_server.service.generate.prompts import derive_seed
from tests.support.servers import Refused, wait_until
from tests.support.tool_models import (
    ANSWER,
    EOS,
    FAMILIES,
    THOUGHT,
    WEATHER,
    function,
    save_babbler,
    save_reciter,
)

ASK = [{"role": "user", "content": "Is it raining?"}]
NOTE = function("weather_note", text={"type": "string", "maxLength": 40}, day={"enum": [1, 2]})
TOOLS = [WEATHER, NOTE, {"type": "function", "function": {"name": "now"}}]
SCHEMA = {"type": "object", "properties": {"name": {"const": "x"}}, "required": ["name"]}
OSLO = ("weather", '{"city": "Oslo"}')


def essence(reply):
    return reply.reasoning, reply.text, reply.tool_calls, reply.token_ids, reply.finish_reason


def called(reply):
    return [(call.name, call.arguments) for call in reply.tool_calls]


@pytest.fixture(params=["http", "grpc"])
def client(request, agents):
    url = agents.url if request.param == "http" else f"grpc://{agents.grpc_address}"
    with Client(url, api_key="key") as client:
        yield client


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_random_model_makes_only_well_formed_calls(tmp_path, gpt2_folder, family):
    save_babbler(tmp_path, gpt2_folder, family)
    model, schemas = LanguageModel(tmp_path), {t["function"]["name"]: t["function"] for t in TOOLS}
    options = {
        "tools": TOOLS,
        "tool_choice": "required",
        "seed": 1,
        "stop": '"',
        "parallel_tool_calls": True,
        "progress": False,
    }
    wild = {"logit_bias": {EOS: 2}, "temperature": 2, "top_p": 1, "max_tokens": 200}
    replies = [model.generate([ASK], **options | wild | {"seed": seed})[0] for seed in range(10)]
    finished = [reply for reply in replies if reply.finish_reason != "length"]
    assert len(finished) > 4 and len({name for reply in finished for name, _ in called(reply)}) > 1
    for reply in finished:
        assert (reply.finish_reason, reply.text) == ("tool_calls", "")
        assert [call.index for call in reply.tool_calls] == list(range(len(reply.tool_calls) or 1))
        for name, arguments in called(reply):
            jsonschema.validate(
                json.loads(arguments), schemas[name].get("parameters", {"const": {}})
            )
    going_on = {EOS: -100} | {model.tokenize(text)[0]: 100 for text in (",", "},")}
    [endless] = model.generate(
        [ASK], **options | {"tools": [WEATHER]}, logit_bias=going_on, max_tokens=80
    )
    assert (len(endless.tool_calls) > 1) == (family != "llama3")


@pytest.mark.parametrize("family", ["llama3", "hermes"])
def test_a_call_without_a_marker_in_the_models_own_order(tmp_path, gpt2_folder, family):
    scripts = [
        (
            "<a>",
            "<|python_tag|>",
            '{"type": "function", "name":',
            ' "weather",',
            ' "parameters": 1',
        ),
        ("<b>", '{\n "arguments": {"city": "Bergen"},', '\n "name": "weather"\n}'),
        ("<c>", '{"name": "Ada",', ' "age": 36}'),
    ][family != "llama3" :]
    save_reciter(tmp_path, gpt2_folder, family, "{{ messages[-1].content }}", scripts)
    chats = [[{"role": "user", "content": script[0]}] for script in scripts]
    options = {"tools": [WEATHER], "seed": 1, "progress": False}
    *calls, answer = LanguageModel(tmp_path).generate(chats, **options)
    for reply in calls:
        assert (reply.text, called(reply), reply.finish_reason) == ("", [OSLO], "tool_calls")
    assert (answer.text, answer.tool_calls) == ('{"name": "Ada", "age": 36}', [])


@pytest.mark.parametrize(
    ("family", "script"),
    [
        ("qwen-xml", ("<a>", "<think>", THOUGHT, "</think>", "<tool_call>")),
        ("gemma4", ("<a>", "<|channel>", "thought\n", THOUGHT, "<channel|>", "<|tool_call>")),
    ],
)
def test_a_model_thinks_and_then_calls_in_its_own_notation(tmp_path, gpt2_folder, family, script):
    save_reciter(tmp_path, gpt2_folder, family, "<a>", [script])
    [reply] = LanguageModel(tmp_path).generate([ASK], tools=[WEATHER], seed=1, progress=False)
    assert (reply.reasoning, reply.text, called(reply)) == (THOUGHT, "", [OSLO])
    assert reply.finish_reason == "tool_calls"


def test_a_backslash_that_begins_no_escape_stands_for_itself(tmp_path, gpt2_folder):
    script = ("<a>", '{"regex": "^\\', "d+\\", '.[0-9]"}')
    save_reciter(tmp_path, gpt2_folder, "hermes", "<a>", [script])
    model, tool = LanguageModel(tmp_path), function("find", regex={"type": "string"})
    schema = tool["function"]["parameters"]
    [reply] = model.generate([ASK], json_schema=schema, temperature=0, progress=False)
    assert json.loads(reply.text) == {"regex": r"^\d+\.[0-9]"}
    # A plain prompt's text is just its tokens, so these must be valid as they are.
    [plain] = model.generate(["<a>"], json_schema=schema, max_tokens=3, progress=False)
    assert "\\d" not in plain.text


def test_a_loop_of_call_result_and_answer(client):
    first = client.chat(ASK, tools=[WEATHER], seed=1, stop_token_ids=[1], stop="Oslo")
    assert (first.reasoning, first.text, called(first)) == (THOUGHT, "", [OSLO])
    assert first.finish_reason == "tool_calls"
    result = {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "Rain."}
    second = client.chat([*ASK, first.message, result], tools=[WEATHER])
    assert (second.text, second.tool_calls, second.finish_reason) == (ANSWER, [], "stop")


def test_each_choice(client):
    def ask(**options):
        return client.chat(ASK, **{"tools": TOOLS[::2], "seed": 3, "max_tokens": 200} | options)

    quick = ask(tools=[WEATHER], chat_template_kwargs={"enable_thinking": False})
    assert (quick.reasoning, quick.text, called(quick)) == ("", "Let me see.", [OSLO])
    assert not ask(tool_choice="none").tool_calls
    named = ask(
        tool_choice={"type": "function", "function": {"name": "now"}}, logit_bias={EOS: -100}
    )
    assert (named.reasoning, called(named)) == (THOUGHT, [("now", "{}")])
    many = {"logit_bias": {EOS: -100}}
    assert len(ask(**many, parallel_tool_calls=False).tool_calls) == 1
    assert len({call.id for call in ask(**many).tool_calls}) > 1


def test_a_schema_applies_only_after_the_reasoning(client):
    reply = client.chat(ASK, json_schema=SCHEMA)
    assert (reply.reasoning, reply.text) == (THOUGHT, '{"name": "x"}')
    quick = client.chat(ASK, json_schema=SCHEMA, chat_template_kwargs={"enable_thinking": False})
    assert client.detokenize(quick.token_ids) == '{"name": "x"}<|endoftext|>'
    both = {"tools": [WEATHER], "json_schema": SCHEMA}
    assert called(client.chat(ASK, **both)) == [OSLO]
    result = {"role": "tool", "content": "Rain."}
    opening = client.tokenize("<tool_call>").tokens[0]
    assert (
        client.chat([*ASK, result], **both, logit_bias={opening: -100, 27: -100}).text == reply.text
    )


@pytest.mark.slow
def test_streamed_and_whole_agree_wherever_the_limit_cuts(client):
    options = {"tools": [WEATHER], "seed": 5}
    whole = client.chat(ASK, **options)
    for limit in range(1, len(whole.token_ids) + 1):
        cut = client.chat(ASK, **options, max_tokens=limit)
        assert essence(client.stream(ASK, **options, max_tokens=limit).result()) == essence(cut)
        assert cut.token_ids == whole.token_ids[:limit] and cut.text == ""
        assert cut.finish_reason == ("tool_calls" if cut.token_ids[-1] == EOS else "length")
        assert all(OSLO[1].startswith(call.arguments) for call in cut.tool_calls)


@pytest.mark.slow
def test_preemption_and_a_crash_in_mid_call_change_nothing(agents):
    tools = [function("note", text={"type": "string", "minLength": 900, "maxLength": 900})]
    with Client(agents.url, api_key="key") as client, ThreadPoolExecutor(8) as threads:

        def ask(seed):
            return client.stream(ASK, tools=tools, seed=seed, max_tokens=250)

        preemptions = agents.metric("preemptions_total")
        # The copies of one request start together, so they surely outgrow the pool.
        body = {"messages": ASK, "tools": tools, "seed": 0, "max_tokens": 250, "n": 6}
        choices = agents.post("/v1/chat/completions", body)["choices"]
        crowded = [
            choice["message"]["tool_calls"][0]["function"]["arguments"] for choice in choices
        ]
        assert agents.metric("preemptions_total") > preemptions

        seeds = [derive_seed(0, copy) for copy in range(6)]
        replies = [ask(seed).result() for seed in seeds]
        alone = list(map(essence, replies))
        assert list(threads.map(lambda seed: essence(ask(seed).result()), seeds)) == alone
        assert crowded == [called(reply)[0][1] for reply in replies]

        restarts, stream, worker = agents.metric("engine_restarts_total"), ask(0), agents.worker
        next(delta for delta in stream if delta.tool_calls)
        worker.send_signal(signal.SIGKILL)
        assert essence(stream.result()) == alone[0]
        wait_until(lambda: agents.metric("engine_restarts_total") == restarts + 1)


def call_of(arguments):
    call = {"id": "a", "function": {"name": "weather", "arguments": arguments}}
    return [*ASK, {"role": "assistant", "content": "", "tool_calls": [call]}]


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        (ASK, {"tools": [WEATHER, function("bad", a={"type": "text"})]}, "the tool bad"),
        (
            ASK,
            {"tools": [{"function": {"name": "none", "parameters": {"not": {}}, "strict": True}}]},
            "the tool none: no value fits it",
        ),
        (
            ASK,
            {"tools": [{"function": {"name": "a", "parameters": {"type": "array"}}}]},
            "tool a must",
        ),
        (ASK, {"tools": [function('a"b')]}, r"tools\[0\].function.name"),
        (ASK, {"tools": [WEATHER] * 2}, "more than one named weather"),
        (ASK, {"tools": TOOLS, "tool_choice": {"function": {"name": "x"}}}, "not in `tools`"),
        (ASK, {"tool_choice": "required"}, "not in `tools`"),
        (ASK, {"tools": TOOLS, "regex": "a"}, "cannot go with `regex`"),
        (ASK, {"chat_template_kwargs": {"enable_thinkng": False}}, "enable_thinkng.*not read"),
        (ASK, {"regex": "("}, "`regex` cannot be used"),
        (
            [*call_of("{}"), {"role": "tool", "tool_call_id": "b", "content": ""}],
            {},
            "the call 'b'",
        ),
    ],
)
def test_what_is_wrong_is_named_before_any_token(client, messages, options, cause):
    with pytest.raises(InvalidRequest, match=cause):
        next(client.stream(messages, **options))


def test_the_bounds_on_grammars_hold(agents):
    costly = function("costly", text={"type": "string", "pattern": "^" + "a?" * 100_000 + "$"})
    with pytest.raises(Refused, match=r"cannot be used.*limit") as refusal:
        agents.generate(messages=ASK, tools=[costly], truncate=True)
    assert (refusal.value.status, refusal.value.param) == (400, "tools")
    with pytest.raises(Refused, match=r"`tools` has [\d,]+ characters; the limit is 262,144"):
        agents.generate(messages=ASK, tools=[function("long", a={"const": "a" * 300_000})])


def test_info_says_which_way_applies(agents):
    ways = [
        (model["tool_syntax"], model["tool_prompt"])
        for model in agents.http.get("/info").json()["models"]
    ]
    assert ways == [("hermes", "template"), ("hermes", "built-in")]


@pytest.mark.parametrize("field", ["names", "begun", "copies", "keep_last", "only_score"])
def test_no_body_can_set_what_only_dialects_may(agents, field):
    with pytest.raises(Refused, match=f"unknown field `{field}`"):
        agents.generate(prompt="a", **{field: 1})
