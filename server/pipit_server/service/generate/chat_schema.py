"""Messages and tools, in OpenAI's form."""

from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, GetCoreSchemaHandler, GetPydanticSchema, Tag, model_validator
from pydantic_core.core_schema import CoreSchema, no_info_after_validator_function

from pipit_server.validation import Strict, Text, by_json_type, or_empty

MAX_TOOLS = 512

Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]


class Function(Strict):
    name: Name
    description: Text = ""
    parameters: dict[str, Any] = Field({}, description="A JSON schema of an object.")
    strict: bool = Field(False, description="Refuse a schema that cannot be held in full.")


class Tool(Strict):
    type: Literal["function"] = "function"
    function: Function


class _FunctionName(Strict):
    name: Name


class NamedTool(Strict):
    type: Literal["function"] = "function"
    function: _FunctionName


ToolChoice = Annotated[
    Annotated[Literal["auto", "none", "required"], Tag("<str>")]
    | Annotated[NamedTool, Tag("<dict>")],
    by_json_type("auto, none, required, or a named function"),
]


class _Called(_FunctionName):
    arguments: Text = Field("", description="An object, as JSON text.")


class _CallBody(Strict):
    id: Text = ""
    type: Literal["function"] = "function"
    function: _Called
    index: int = Field(0, description="Ignored, so that a reply's calls can be sent back.")


class CompactCall(NamedTuple):
    """A `_CallBody` in an eighth of the memory, since a chat may hold very many."""

    id: str
    name: str
    arguments: str


def _validate_as_tool_call(_: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
    def compact(call: _CallBody) -> CompactCall:
        return CompactCall(call.id, call.function.name, call.function.arguments)

    return no_info_after_validator_function(compact, handler(_CallBody))


_PastCall = Annotated[CompactCall, GetPydanticSchema(_validate_as_tool_call)]


class ChatTurn(Strict):
    synonyms = {"reasoning_content": "reasoning"}

    role: Literal["system", "user", "assistant", "tool"]
    content: Text = ""
    reasoning: Text = ""
    tool_calls: list[_PastCall] = or_empty(list, max_length=MAX_TOOLS, fail_fast=True)
    tool_call_id: Text | None = Field(None, description="The call whose result this is.")

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        if self.role != "assistant" and (self.tool_calls or self.reasoning):
            raise ValueError("only the assistant's turn can have `tool_calls` or `reasoning`")
        if self.role != "tool" and self.tool_call_id is not None:
            raise ValueError("only a tool's turn can have a `tool_call_id`")
        if not (self.tool_calls or self.reasoning or "content" in self.model_fields_set):
            raise ValueError("`content` is required")
        return self

    @property
    def characters(self) -> int:
        of_calls = sum(len(name) + len(arguments) for _, name, arguments in self.tool_calls)
        return len(self.content) + len(self.reasoning) + of_calls
