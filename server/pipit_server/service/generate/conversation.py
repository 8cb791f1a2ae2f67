"""Checks a request's messages and tools against each other, and makes a chat of them."""

import json
import reprlib
from collections.abc import Callable, Iterator
from typing import Any

from pipit_model.text.tools.turns import Chat, PastCall, Turn
from pipit_server.errors import InvalidRequest
from pipit_server.piecewise.json_text import read_json
from pipit_server.service.generate.chat_schema import Function, Message
from pipit_server.service.generate.schema import MAX_GRAMMAR_CHARACTERS, TextInput
from pipit_server.service.generate.schema_outline import outline
from pipit_server.validation import too_long


def read_chat(request: TextInput, check: Callable[[], None]) -> Chat:
    """With `tool_choice: none` the model is not shown the tools, or a small one would call them."""
    shown = [] if request.tool_choice == "none" else request.tools
    tools = [{"type": "function", "function": _describe(tool.function)} for tool in shown]
    if (size := len(_as_text(tools, "`tools`", "tools"))) > MAX_GRAMMAR_CHARACTERS:
        raise too_long("`tools`", size, "characters", MAX_GRAMMAR_CHARACTERS, "tools")
    turns = list(_turns(request.messages or [], request.name_of("messages"), check))
    if shown_schema := _shown_schema(request):
        given = [turns.pop(0).content] if turns[0].role == "system" else []
        turns.insert(0, Turn("system", "\n\n".join([*given, shown_schema])))
    return Chat(turns, tools, request.chat_template_kwargs, request.begun)


def _shown_schema(request: TextInput) -> str:
    """For the system turn, where it helps most and is cached from one message to the next."""
    if request.json_schema is None or request.must_call:
        return ""
    param = request.name_of("json_schema")
    if (size := len(_as_text(request.json_schema, f"`{param}`", param))) > MAX_GRAMMAR_CHARACTERS:
        raise too_long(f"`{param}`", size, "characters", MAX_GRAMMAR_CHARACTERS, param)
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
    own = {"name": function.name, "description": function.description}
    return own | {"parameters": schema_of(function)}


def _as_text(value: Any, subject: str, param: str) -> str:
    try:
        text = json.dumps(value, allow_nan=False, ensure_ascii=False)
        text.encode()
    except (ValueError, TypeError, RecursionError) as error:
        raise InvalidRequest(f"{subject} is not JSON: {error}", param) from None
    return text


def _turns(messages: list[Message], param: str, check: Callable[[], None]) -> Iterator[Turn]:
    unanswered: list[tuple[str, PastCall]] = []
    count = 0
    for message in messages:
        check()
        calls, answers = [], None
        for own in message.tool_calls:
            subject = f"the arguments of the call {reprlib.repr(own.id)} to {own.function.name}"
            arguments = read_json(own.function.arguments.encode() or b"{}", subject, param)
            if not isinstance(arguments, dict):
                raise InvalidRequest(f"{subject} must be a JSON object", param)
            _as_text(arguments, subject, param)
            calls.append(
                (own.id, PastCall(f"{(count := count + 1):09}", own.function.name, arguments))
            )
        if message.role == "tool":
            wanted = message.tool_call_id
            fitting = (at for at, (own_id, _) in enumerate(unanswered) if wanted in (None, own_id))
            if (at := next(fitting, None)) is not None:
                _, answers = unanswered.pop(at)
            elif wanted is not None:
                raise InvalidRequest(
                    f"`{param}` has a result for the call {reprlib.repr(wanted)}, but the "
                    "assistant's last calls before it have no such one, or it has a result already",
                    param,
                )
        unanswered = calls or unanswered
        past = tuple(call for _, call in calls)
        yield Turn(message.role, message.content, message.reasoning, past, answers)
