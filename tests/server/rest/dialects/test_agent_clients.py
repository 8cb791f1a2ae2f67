"""The clients that agents use, each through a whole loop of call, result and answer."""

import asyncio
from functools import partial
from typing import Literal

import agents as openai_agents
import anthropic
import openai
import pytest
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

from tests.support.tool_models import ANSWER, EOS, THOUGHT, WEATHER

QUESTION = "Is it raining?"
ASK = [{"role": "user", "content": QUESTION}]
FLAT = {"type": "function", **WEATHER["function"], "strict": True}
ANTHROPICS = {"name": "weather", "input_schema": WEATHER["function"]["parameters"]}


@pytest.fixture
def settings(agents):
    return {"base_url": f"{agents.url}/v1", "api_key": "key"}


@pytest.fixture
def claude(agents):
    return anthropic.Anthropic(base_url=agents.url, api_key="key")


@pytest.fixture
def weather():
    def weather(city: Literal["Oslo"]) -> str:
        """Tells the weather."""
        weather.asked.append(city)
        return "Rain."

    weather.asked = []
    return weather


def test_chat_completions(settings):
    create = openai.OpenAI(**settings).chat.completions.create
    [first] = create(model="agent", messages=ASK, tools=[WEATHER]).choices
    [call] = first.message.tool_calls
    assert (first.finish_reason, first.message.content) == ("tool_calls", None)
    assert first.message.reasoning == first.message.reasoning_content == THOUGHT
    result = {
        "role": "tool",
        "tool_call_id": call.id,
        "content": [{"type": "text", "text": "Rain."}],
    }
    [second] = create(
        model="agent", messages=[*ASK, first.message, result], tools=[WEATHER]
    ).choices
    assert (second.finish_reason, second.message.content) == ("stop", ANSWER)
    [quick] = create(model="agent", messages=ASK, tools=[WEATHER], reasoning_effort="none").choices
    assert quick.message.content == "Let me see."


def test_parallel_calls_stream_as_they_come_whole(settings):
    completions = openai.OpenAI(**settings).chat.completions
    only = {"mode": "required", "tools": [{"type": "function", "function": {"name": "weather"}}]}
    request = {
        "model": "agent",
        "messages": ASK,
        "seed": 1,
        "max_tokens": 120,
        "logit_bias": {EOS: -100},
    }
    request["tools"] = [WEATHER, {"type": "function", "function": {"name": "other"}}]
    request["tool_choice"] = {"type": "allowed_tools", "allowed_tools": only}
    [whole] = completions.create(**request).choices
    with completions.stream(**request) as stream:
        list(stream)
        [streamed] = stream.current_completion_snapshot.choices
    expected, found = (
        [
            (call.id, call.function.name, call.function.arguments)
            for call in choice.message.tool_calls
        ]
        for choice in (whole, streamed)
    )
    assert found == expected and len(found) > 1 and {name for _, name, _ in found} == {"weather"}
    assert whole.finish_reason == streamed.finish_reason == "length"


def test_responses(settings):
    responses = openai.OpenAI(**settings).responses
    request = {
        "model": "agent",
        "tools": [FLAT],
        "instructions": "Be brief.",
        "extra_body": {"seed": 1},
    }
    first = responses.create(input=QUESTION, **request)
    thought, call = first.output
    assert (thought.content[0].text, call.arguments) == (THOUGHT, '{"city": "Oslo"}')
    assert first.usage.output_tokens_details.reasoning_tokens == 2
    type(first).model_validate(first.to_dict())
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Rain."}
    for given, kinds in (
        (QUESTION, ["reasoning", "function_call"]),
        ([*ASK, thought, call, result], ["message"]),
    ):
        with responses.stream(input=given, **request) as stream:
            events, final = list(stream), stream.get_final_response()
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert [item.type for item in final.output] == kinds
    assert final.output_text == ANSWER == responses.create(input=given, **request).output_text
    cut = responses.create(input=QUESTION, max_output_tokens=2, **request)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    for fields, cause in [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "web_search"),
        ({"tools": [{"type": "local_shell"}]}, "local_shell"),
        ({"input": [*ASK, result]}, f"`input` has a result for the call '{call.call_id[:9]}"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause):
            responses.create(**{"model": "agent", "input": QUESTION} | fields)


def test_anthropics_messages(claude):
    prompt = {
        "model": "agent",
        "system": "Be brief.",
        "tools": [ANTHROPICS],
        "thinking": {"type": "adaptive"},
    }
    request = prompt | {"max_tokens": 200, "extra_body": {"seed": 1}}
    first = claude.messages.create(messages=ASK, **request)
    thought, call = first.content
    assert (thought.thinking, call.input, first.stop_reason) == (
        THOUGHT,
        {"city": "Oslo"},
        "tool_use",
    )
    counted = claude.messages.count_tokens(messages=ASK, **prompt).input_tokens
    assert counted == first.usage.input_tokens + first.usage.cache_read_input_tokens
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Rain."}
    later = [
        *ASK,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    ]
    for messages in (ASK, later):
        with claude.messages.stream(messages=messages, **request) as stream:
            streamed, whole = (
                stream.get_final_message(),
                claude.messages.create(messages=messages, **request),
            )
        assert [block.to_dict(exclude_none=True) for block in streamed.content] == [
            block.to_dict() for block in whole.content
        ]
    assert (whole.content[0].text, whole.stop_reason) == (ANSWER, "end_turn")
    stopped = claude.messages.create(messages=later, stop_sequences=[" in "], **request)
    assert (stopped.content[0].text, stopped.stop_sequence) == ("It is raining", " in ")


def test_anthropics_budget_ends_the_thinking(claude):
    request = {"model": "agent", "messages": ASK, "max_tokens": 50, "extra_body": {"seed": 1}}
    request["thinking"] = {"type": "enabled", "budget_tokens": 1}
    # It would close its thinking with the next token anyway, so that token is forbidden.
    closing = claude.post("/tokenize", body={"prompt": "</think>"}, cast_to=object)["tokens"][0]
    request["extra_body"]["logit_bias"] = {closing: -100}
    schema = WEATHER["function"]["parameters"]
    thought, call = claude.messages.create(tools=[ANTHROPICS], **request).content
    assert (thought.thinking, call.input) == (THOUGHT, {"city": "Oslo"})
    request["extra_body"]["output_format"] = {"type": "json_schema", "schema": schema}
    with claude.messages.stream(**request) as stream:
        thought, answer = stream.get_final_message().content
    assert (thought.thinking, answer.text) == (THOUGHT, '{"city": "Oslo"}')
    cut = claude.messages.create(**request | {"max_tokens": 3})
    assert cut.usage.output_tokens <= 3


def test_anthropics_examples_reach_the_model(claude):
    count = partial(claude.messages.count_tokens, model="agent", messages=ASK)
    described = ANTHROPICS | {"description": 'Examples of its arguments: [{"city": "Oslo"}]'}
    with_examples = ANTHROPICS | {"input_examples": [{"city": "Oslo"}]}
    assert count(tools=[with_examples]) == count(tools=[described]) != count(tools=[ANTHROPICS])


def test_anthropics_other_ways(claude, agents):
    request = {"model": "agent", "max_tokens": 50}
    begun = [*ASK, {"role": "assistant", "content": "<tell>"}]
    assert claude.messages.create(messages=begun, **request).content[0].text == ANSWER
    assert (
        claude.messages.create(messages=ASK, model="agent", max_tokens=0).stop_reason
        == "max_tokens"
    )
    forced = {"tools": [ANTHROPICS], "tool_choice": {"type": "tool", "name": "weather"}}
    assert [
        block.type for block in claude.messages.create(messages=ASK, **request, **forced).content
    ] == ["tool_use"]
    assert [model.display_name for model in claude.models.list()] == ["agent", "babbler"]
    with pytest.raises(anthropic.BadRequestError, match="'image'"):
        claude.messages.create(
            messages=[{"role": "user", "content": [{"type": "image"}]}], **request
        )
    for key, status in (("key", 200), ("wrong", 401)):
        headers = {"authorization": "", "x-api-key": key}
        response = agents.http.post(
            "/v1/messages", json={"messages": ASK, **request}, headers=headers
        )
        assert response.status_code == status
    assert response.json()["error"]["type"] == "authentication_error"


@pytest.mark.parametrize("options", [{}, {"streaming": True}, {"use_responses_api": True}])
def test_langchain(settings, weather, options):
    agent = create_agent(ChatOpenAI(model="agent", **settings, **options), [weather])
    assert agent.invoke({"messages": ASK})["messages"][-1].text == ANSWER
    assert weather.asked == ["Oslo"]


@pytest.mark.parametrize("api", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
def test_openai_agents(settings, weather, api):
    async def run():
        async with openai.AsyncOpenAI(**settings) as client:
            model, tools = (
                getattr(openai_agents, api)("agent", client),
                [openai_agents.function_tool(weather)],
            )
            agent = openai_agents.Agent(
                "Forecaster", instructions="Be brief.", model=model, tools=tools
            )
            streamed = openai_agents.Runner.run_streamed(agent, QUESTION)
            async for _ in streamed.stream_events():
                pass
            return streamed.final_output, (
                await openai_agents.Runner.run(agent, QUESTION)
            ).final_output

    openai_agents.set_tracing_disabled(True)
    assert asyncio.run(run()) == (ANSWER, ANSWER)
    assert weather.asked == ["Oslo"] * 2
