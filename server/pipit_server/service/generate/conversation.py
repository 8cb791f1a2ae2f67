"""Checks a request's messages and tools against each other, and makes a chat of them."""

import json
import reprlib
from collections.abc import Callable, Iterator
from typing import Any

from pipit_model.text.tools.turns import Chat, PastCall, Turn
from pipit_server.errors import InvalidRequest, TooLarge
from pipit_server.piecewise.json_text import read_object
from pipit_server.service.generate.chat_schema import ChatTurn, Function
from pipit_server.service.generate.schema import TextInput, grammar_source
from pipit_server.service.generate.schema_outline import outline


def read_chat(request: TextInput, check: Callable[[], None]) -> Chat:
    """With `tool_choice: none` the model is not shown the tools, or a small one would call them."""
    shown = [] if request.tool_choice == "none" else request.tools
    tools = [{"type": "function", "function": _describe(tool.function)} for tool in shown]
    grammar_source(tools, "tools", TooLarge)
    turns = list(_turns(request.messages or [], request.name_of("messages"), check))
    if shown_schema := _shown_schema(request):
        given = [turns.pop(0).content] if turns[0].role == "system" else []
        turns.insert(0, Turn("system", "\n\n".join([*given, shown_schema])))
    return Chat(turns, tools, request.chat_template_kwargs, request.begun)


def _shown_schema(request: TextInput) -> str:
    """The reply's schema in words. It goes in the system turn, which the prefix cache keeps."""
    if request.json_schema is None or request.must_call:
        return ""
    grammar_source(request.json_schema, request.name_of("json_schema"))
    return outline(request.json_schema, beside_tools=bool(request.callable_tools))


def schema_of(function: Function) -> dict[str, Any]:
    schema = function.parameters or {"type": "object", "properties": {}}
    if schema.get("type", "object") != "object":
        raise InvalidRequest(
            f"the schema of the tool {function.name} must be of type object, "
            f"but is of type {reprlib.repr(schema['type'])}",
            "tools",
        )
    return schema if "type" in schema else {"type": "object"} | schema


def _describe(function: Function) -> dict[str, Any]:
    return function.model_dump(include={"name", "description"}) | {
        "parameters": schema_of(function)
    }


def _turns(messages: list[ChatTurn], param: str, check: Callable[[], None]) -> Iterator[Turn]:
    unanswered: list[tuple[str, PastCall]] = []
    count = 0
    for message in messages:
        check()
        calls, whole, texts, answers = [], [], [message.content], None
        for call_id, name, text in message.tool_calls:
            arguments = read_arguments(text, f"the call {reprlib.repr(call_id)} to {name}", param)
            calls.append((call_id, PastCall(f"{(count := count + 1):09}", name, arguments or {})))
            if arguments is None:
                texts.append(f"I called {name} with arguments that are not valid: {text}")
            else:
                whole.append(calls[-1][1])
        if message.role == "tool":
            wanted = message.tool_call_id
            fitting = (at for at, (given, _) in enumerate(unanswered) if wanted in (None, given))
            if (at := next(fitting, None)) is not None:
                _, answers = unanswered.pop(at)
            elif wanted is not None:
                raise InvalidRequest(
                    f"`{param}` has a result for the call {reprlib.repr(wanted)}, but the "
                    "assistant's last calls before it have no such one, or it has a result already",
                    param,
                )
        unanswered = calls or unanswered
        content = "\n".join(filter(None, texts))
        yield Turn(message.role, content, message.reasoning, tuple(whole), answers)


def read_arguments(text: str, subject: str, param: str) -> dict[str, Any] | None:
    """None unless they are a JSON object, which those of a call cut by `max_tokens` are not.

    No template can write such a call, so the model is told of it in words, and can try again.
    """
    try:
        arguments = read_object(text.encode() or b"{}", subject, param)
        json.dumps(arguments, allow_nan=False, ensure_ascii=False).encode()
    except (InvalidRequest, ValueError):
        return None
    return arguments
