"""The tools of the Responses API, each turned into the plain function that a model can call.

A tool in a namespace becomes `namespace.name`. A custom tool, which takes free text, becomes a
function whose only argument is that text.
"""

import json
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from pydantic import Field
from pydantic_core import from_json

from pipit_server.errors import InvalidRequest
from pipit_server.rest.dialects.foreign import Fields, ForeignBody, function_tool, only_allowed
from pipit_server.service.generate.chat_schema import MAX_TOOLS, Name
from pipit_server.validation import Text, too_long

# The provider would run these. Agents list them unasked and can do without, so they are left out.
_HOSTED = ("web_search", "file_search", "code_interpreter", "image_generation", "mcp")


class _InputFormat(ForeignBody):
    syntax: Literal["lark", "regex"] | None = None
    definition: Text = ""


class _ClientTool(ForeignBody):
    type: Literal["function", "custom", "namespace"]
    name: Name
    description: Text = ""
    parameters: Any = None
    strict: Any = None
    format: _InputFormat = _InputFormat()
    tools: list[Fields] = Field([], max_length=MAX_TOOLS, fail_fast=True)


class _ToolList(ForeignBody):
    tools: list[_ClientTool] = Field(fail_fast=True)


class OfferedTool(NamedTuple):
    tool: _ClientTool
    namespace: str | None = None
    introduction: str = ""  # the namespace's description, which only its first tool carries

    def as_function(self) -> Fields:
        tool, texts = self.tool, [self.introduction, self.tool.description]
        fields = dict(tool) | {"name": full_name(self.namespace, tool.name)}
        if tool.type == "custom":
            text, (syntax, grammar) = {"type": "string"}, dict(tool.format).values()
            if syntax == "regex":
                text["pattern"] = f"^(?:{grammar})$"
            elif syntax:
                texts.append(f"The input must follow this Lark grammar:\n{grammar}")
            schema = {"type": "object", "properties": {"input": text}, "required": ["input"]}
            fields["parameters"] = schema
        return function_tool(fields | {"description": "\n".join(filter(None, texts))}, "parameters")


class Toolbox:
    def __init__(self, tools: list[Fields]) -> None:
        if (count := sum(map(_size, tools))) > MAX_TOOLS:
            raise too_long("`tools`", count, "tools", MAX_TOOLS, "tools")
        self._offered = list(_flattened([tool for tool in tools if not _is_hosted(tool)]))
        self._by_name = {full_name(each.namespace, each.tool.name): each for each in self._offered}

    def native_fields(self, choice: Any) -> Fields:
        """The native `tools` and `tool_choice`."""
        functions = [offered.as_function() for offered in self._offered]
        if not isinstance(choice, dict):
            return {"tools": functions, "tool_choice": choice}
        if choice.get("type") == "allowed_tools":
            return only_allowed(functions, choice, self._names_meant)
        if choice.get("type") not in ("function", "custom"):
            message = f"`tool_choice` asks for {choice.get('type')!r:.60}, which Pipit does not run"
            raise InvalidRequest(message, "tool_choice")
        name = full_name(choice.get("namespace"), choice.get("name"))
        return {"tools": functions, "tool_choice": {"function": {"name": name}}}

    def call_item(self, name: str, arguments: str) -> Fields:
        """The model's call of a function, as the item that the client expects for its tool."""
        tool, namespace, _ = self._by_name[name]
        item = {"name": tool.name} | ({"namespace": namespace} if namespace else {})
        if tool.type == "function":
            return item | {"type": "function_call", "arguments": arguments}
        parsed = from_json(arguments.strip() or "{}", allow_partial="trailing-strings")
        return item | {"type": "custom_tool_call", "input": parsed.get("input", "")}

    def takes_text(self, name: str) -> bool:
        return self._by_name[name].tool.type == "custom"

    def _names_meant(self, allowed: Fields) -> list[str]:
        if allowed.get("type") == "namespace":
            space = allowed.get("name")
            return [name for name, each in self._by_name.items() if each.namespace == space]
        name = str(full_name(allowed.get("namespace"), allowed.get("name")))
        return [] if _is_hosted(allowed) else [name]


def past_call(item: Fields) -> Fields:
    """A `function_call` or `custom_tool_call` of the conversation, as a native call."""
    arguments = item.get("arguments")
    if item["type"] == "custom_tool_call":
        arguments = json.dumps({"input": item.get("input")}, ensure_ascii=False)
    name = full_name(item.get("namespace"), item.get("name"))
    return {"id": item.get("call_id"), "function": {"name": name, "arguments": arguments}}


def full_name(namespace: Any, name: Any) -> Any:
    """A name that is no text is left for the native request to refuse."""
    return f"{namespace}.{name}" if namespace and isinstance(name, str) else name


def _is_hosted(tool: Fields) -> bool:
    return str(tool.get("type")).startswith(_HOSTED)


def _size(tool: Fields) -> int:
    return len(members) if isinstance(members := tool.get("tools"), list) else 1


def _flattened(tools: list[Fields]) -> Iterator[OfferedTool]:
    for tool in _ToolList.parse({"tools": tools}).tools:
        if tool.type != "namespace":
            yield OfferedTool(tool)
            continue
        for at, member in enumerate(_ToolList.parse({"tools": tool.tools}).tools):
            if member.type == "namespace":
                raise InvalidRequest(f"the namespace {tool.name} holds another", "tools")
            yield OfferedTool(member, tool.name, "" if at else tool.description)
