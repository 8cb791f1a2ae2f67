"""The shapes of request that real agents send, with texts of our own.

Each agent goes through a call, its result and a second turn, as it was seen to do with
Claude Code 2.1, Codex 0.177, Vercel's AI SDK 6 and pydantic-ai.
"""

import json
from itertools import count

import anthropic
import openai
import pytest

from tests.support.servers import Refused
from tests.support.tool_models import ANSWER, EOS, WEATHER

SCHEMA = WEATHER["function"]["parameters"]
FLAT = {"type": "function", **WEATHER["function"]}
QUESTION = "Is it raining?"
ASK = [{"role": "user", "content": QUESTION}]


def rules(agent):
    """A long system prompt, which no other test has left in the cache."""
    return " ".join(f"{agent} counts the birds on pond {n}." for n in range(30))


def parts(kind, *texts, **more):
    return [{"type": kind, "text": text, **more} for text in texts]


@pytest.fixture
def claude(agents):
    return anthropic.Anthropic(base_url=agents.url, api_key="key", timeout=120, max_retries=0)


@pytest.fixture
def responses(agents):
    return openai.OpenAI(base_url=f"{agents.url}/v1", api_key="key", max_retries=0).responses


def test_claude_code(claude):
    numbers, cached = count(), {"cache_control": {"type": "ephemeral"}}
    hidden = {"name": "later", "input_schema": {"type": "object"}, "defer_loading": True}

    def send(messages):
        billing = f"x-anthropic-billing-header: cc_version=1.{next(numbers)}; cc_entrypoint=cli;"
        with claude.beta.messages.stream(
            model="agent",
            system=parts("text", billing) + parts("text", rules("Claude"), **cached),
            messages=messages,
            tools=[{"name": "weather", "input_schema": SCHEMA}, hidden],
            max_tokens=32000,
            thinking={"type": "adaptive", "display": "omitted"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            output_config={"effort": "high"},
            metadata={"user_id": "someone"},
            extra_body={"temperature": 0},
        ) as stream:
            return stream.get_final_message()

    chat = [
        {"role": "user", "content": parts("text", "A reminder.", QUESTION)},
        {"role": "system", "content": parts("text", "The folder is empty.", **cached)},
    ]
    first = send(chat)
    found = [*parts("text", "Rain."), {"type": "tool_reference", "tool_name": "later"}]
    result = {"type": "tool_result", "tool_use_id": first.content[-1].id, "content": found}
    chat += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = send(chat)
    assert (first.stop_reason, second.content[0].text) == ("tool_use", ANSWER)
    third = send([*chat, {"role": "assistant", "content": second.content}, *ASK])
    for later in (second, third):
        assert later.usage.cache_read_input_tokens >= 0.9 * first.usage.input_tokens > 200


def test_anthropics_reply_may_run_to_the_end_of_the_context(claude, agents):
    request = {"model": "babbler", "extra_body": {"ignore_eos": True}}
    long = [{"role": "user", "content": " bird" * 1000}]
    reply = claude.messages.create(messages=long, max_tokens=32000, **request)
    used = reply.usage
    assert reply.stop_reason == "model_context_window_exceeded"
    assert used.input_tokens + used.cache_read_input_tokens + used.output_tokens == 1024
    assert (
        claude.messages.create(messages=long, max_tokens=2, **request).stop_reason == "max_tokens"
    )
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long: `messages` has 20"):
        claude.messages.create(messages=long * 2, max_tokens=32000, **request)
    with pytest.raises(Refused, match="`max_tokens` is 32000"):
        agents.generate(model="babbler", messages=long, max_tokens=32000)


CODEX = {
    "tools": [
        {"type": "namespace", "name": "sky", "description": "Of the sky.", "tools": [FLAT]},
        {"type": "web_search", "external_web_access": False},
    ],
    "parallel_tool_calls": True,
    "reasoning": {"summary": "auto"},
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "a thread",
    "store": False,
    "extra_body": {"client_metadata": {"turn_id": "1"}},
}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#", "additionalProperties": False}
VERCEL = {"tools": [FLAT | {"parameters": SCHEMA | DRAFT_7}], "store": False}
PYDANTIC_AI = {"tools": [FLAT | {"strict": True}], "instructions": rules("pydantic-ai")}


@pytest.mark.parametrize(
    ("fields", "start", "namespace"),
    [
        (CODEX, [{"role": "developer", "content": parts("input_text", rules("Codex"))}] * 2, "sky"),
        (VERCEL, [{"role": "system", "content": rules("Vercel")}], None),
        (PYDANTIC_AI, [], None),
    ],
    ids=["codex", "vercel", "pydantic-ai"],
)
def test_agents_on_responses(responses, fields, start, namespace):
    def send(items):
        *_, last = responses.create(model="agent", input=items, stream=True, **fields)
        return last.response

    items = [*start, {"role": "user", "content": parts("input_text", QUESTION)}]
    first = send(items)
    call = first.output[-1]
    assert (call.name, call.namespace, call.arguments) == ("weather", namespace, '{"city": "Oslo"}')
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Rain."}
    second = send(items := [*items, *first.output, result])
    assert second.output_text == ANSWER
    for later in (second, send([*items, *second.output, *ASK])):
        assert later.usage.input_tokens_details.cached_tokens >= 0.9 * first.usage.input_tokens


def test_a_custom_tool_gets_plain_text(responses):
    grammar = {"type": "grammar", "syntax": "regex", "definition": 'say "[ab]"\\nend'}
    request = {"model": "agent", "tools": [{"type": "custom", "name": "patch", "format": grammar}]}
    request["tool_choice"] = {"type": "custom", "name": "patch"}
    events = list(responses.create(input=QUESTION, stream=True, **request))
    call = events[-1].response.output[-1]
    assert call.type == "custom_tool_call" and call.input in ('say "a"\nend', 'say "b"\nend')
    deltas = [e.delta for e in events if e.type == "response.custom_tool_call_input.delta"]
    assert "".join(deltas) == call.input and not any("function" in e.type for e in events)
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Done."}
    later = responses.create(input=[*ASK, call, result], **request | {"tool_choice": "auto"})
    assert later.output_text == ANSWER
    whole = events[-1].response.usage.output_tokens
    for limit in range(4, whole - 3):
        cut = responses.create(input=QUESTION, max_output_tokens=limit, **request)
        assert cut.status in ("incomplete", "completed") and cut.usage.output_tokens <= limit


def test_a_namespace_can_be_the_allowed_tools(responses):
    only = {"type": "allowed_tools", "mode": "required", "tools": CODEX["tools"]}
    tools = [{"type": "function", "name": "other"}, *CODEX["tools"]]
    call = responses.create(model="babbler", input=QUESTION, tools=tools, tool_choice=only).output[
        0
    ]
    assert (call.namespace, call.name) == ("sky", "weather")


@pytest.mark.parametrize("item", [{"type": "item_reference", "id": "msg_1"}, {"id": "msg_1"}])
def test_a_reference_to_a_stored_item_gets_the_setting_that_avoids_it(responses, item):
    with pytest.raises(openai.BadRequestError, match=r"input\[1\].*store: false"):
        responses.create(model="agent", input=[*ASK, item])


@pytest.mark.parametrize("model", ["agent", "babbler"])
def test_a_call_that_we_cut_can_be_sent_back(agents, model):
    request = {"model": model, "tools": [WEATHER], "messages": ASK, "logit_bias": {EOS: -100}}
    forced = request | {"tool_choice": "required", "seed": 1}
    replies = (agents.generate(**forced, max_tokens=limit) for limit in count(4))
    calls = next(
        reply["tool_calls"]
        for reply in replies
        if any('":' in call["function"]["arguments"] for call in reply["tool_calls"])
    )
    with pytest.raises(ValueError):
        json.loads(arguments := calls[0]["function"]["arguments"])
    result = {"role": "tool", "tool_call_id": calls[0]["id"], "content": "Bad JSON, try again."}
    chat = {"model": model, "messages": [*ASK, {"role": "assistant", "tool_calls": calls}, result]}
    assert agents.post("/v1/chat/completions", chat | {"max_tokens": 1})["choices"]
    tokens = agents.post("/tokenize", chat)["tokens"]
    prompt = agents.post("/detokenize", {"model": model, "tokens": tokens})["text"]
    assert arguments in prompt and result["content"] in prompt


def test_a_picture_is_refused_by_its_type(agents):
    content = [{"type": "image_url", "image_url": {"url": "data:"}}]
    with pytest.raises(openai.BadRequestError, match="part of type 'image_url'"):
        openai.OpenAI(base_url=f"{agents.url}/v1", api_key="key").chat.completions.create(
            model="agent", messages=[{"role": "user", "content": content}]
        )
