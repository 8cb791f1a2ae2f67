"""The text requests of the native API. Every dialect and transport translates into these."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, Tag, ValidationInfo, field_validator, model_validator
from pydantic.json_schema import SkipJsonSchema

from pipit_model.kernels.sampling import MAX_LOGIT_BIASES, MAX_LOGPROBS, MAX_SEED
from pipit_server.config.sampling import SamplingFields
from pipit_server.errors import InvalidRequest, ServiceError
from pipit_server.service.generate.chat_schema import MAX_TOOLS, ChatTurn, Tool, ToolChoice
from pipit_server.validation import Strict, Text, by_json_type, or_empty, too_long

MAX_TOKEN_IDS = 1_000_000
MAX_PROMPTS = 1024
MAX_MESSAGES = 10_000
MAX_CHAT_CHARACTERS = 4 << 20  # what a REST body can hold
MAX_GRAMMAR_CHARACTERS = 256 * 1024
DEFAULT_MAX_TOKENS = 64

# Ids are checked against the vocabulary later, once the model is known.
TokenIds = Annotated[list[int], Field(max_length=MAX_TOKEN_IDS, fail_fast=True)]
Prompt = Annotated[
    Annotated[Text, Tag("<str>")] | Annotated[TokenIds, Tag("<list>")],
    by_json_type("text or a list of token ids"),
]
_Biases = dict[
    Annotated[str, Field(pattern=r"^-?[0-9]{1,30}$")], Annotated[float, Field(ge=-100, le=100)]
]


def grammar_source(value: Any, param: str, refusal: type[ServiceError] = InvalidRequest) -> str:
    """A pattern as it is, or anything else as JSON. Refuses what is too long to compile."""
    try:
        is_text = isinstance(value, str)
        source = value if is_text else json.dumps(value, allow_nan=False, ensure_ascii=False)
        source.encode()
    except (ValueError, TypeError, RecursionError) as error:
        raise InvalidRequest(f"`{param}` is not JSON: {error}", param) from None
    if (size := len(source)) > MAX_GRAMMAR_CHARACTERS:
        limit = f"the limit is {MAX_GRAMMAR_CHARACTERS:,}"
        raise refusal(f"`{param}` has {size:,} characters; {limit}", param)
    return str(source)


class TextInput(Strict):
    model: Text | None = Field(None, description="Default: the first that can take this input.")
    messages: list[ChatTurn] | None = Field(
        None, min_length=1, max_length=MAX_MESSAGES, fail_fast=True, description="A chat."
    )
    chat_template_kwargs: dict[Text, bool] = or_empty(
        dict, max_length=16, description="Switches of the chat template, such as `enable_thinking`."
    )
    tools: list[Tool] = or_empty(
        list, max_length=MAX_TOOLS, fail_fast=True, description="Functions that a chat may call."
    )
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool | None = Field(
        None, description="false allows one call at most. Default: if the template knows tools."
    )
    json_schema: dict[str, Any] | None = Field(
        None, description="The reply is JSON that fits this. A chat is shown it too."
    )
    parse_special: bool = Field(True, description="false reads `<|endoftext|>` as plain text.")
    add_special_tokens: bool = Field(True, description="Add BOS to text, if the tokenizer does.")

    internal: ClassVar[tuple[str, ...]] = ("names", "begun")
    names: SkipJsonSchema[Mapping[str, str] | None] = None
    begun: SkipJsonSchema[str] = ""  # the start of a chat's reply, which the model continues

    @classmethod
    def translated(cls, fields: dict[str, Any], names: Mapping[str, str], **internal: Any) -> Self:
        """A request made from another dialect's. Errors will call our fields by its `names`."""
        return cls.parse(fields, names).model_copy(update=internal | {"names": names})

    def name_of(self, field: str) -> str:
        return self.names.get(field, field) if self.names else field

    @field_validator("messages")
    @classmethod
    def _check_length(cls, messages: list[ChatTurn]) -> list[ChatTurn]:
        if (size := sum(message.characters for message in messages)) > MAX_CHAT_CHARACTERS:
            raise too_long("`messages`", size, "characters", MAX_CHAT_CHARACTERS, "messages")
        return messages

    @model_validator(mode="after")
    def _check_tools(self) -> Self:
        if self.tools:
            if self.messages is None:
                raise ValueError("`tools` needs a chat, in `messages`")
            [(name, count)] = Counter(tool.function.name for tool in self.tools).most_common(1)
            if count > 1:
                raise ValueError(f"`tools` has more than one named {name}")
        if self.must_call and not self.callable_tools:
            raise ValueError("`tool_choice` asks for a tool that is not in `tools`")
        return self

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def callable_tools(self) -> list[Tool]:
        if isinstance(choice := self.tool_choice, str):
            return [] if choice == "none" else self.tools
        return [tool for tool in self.tools if tool.function.name == choice.function.name]

    def _given(self, info: ValidationInfo, *fields: str) -> list[str]:
        names, given = info.context or {}, self.model_fields_set
        return [f"`{names.get(name, name)}`" for name in fields if name in given]


class GenerateRequest(SamplingFields, TextInput):
    synonyms = {"max_new_tokens": "max_tokens"}

    prompt: Prompt | None = Field(None, description="Text, or a list of token ids.")
    prompts: list[Prompt] | None = Field(
        None,
        min_length=1,
        max_length=MAX_PROMPTS,
        fail_fast=True,
        description="Several prompts, each answered as if it were sent alone.",
    )
    suffix: Text | None = Field(None, description="The text after the reply, for a code model.")
    seed: int | None = Field(None, ge=0, le=MAX_SEED, description="Default: drawn, and reported.")
    logit_bias: _Biases = or_empty(dict, max_length=MAX_LOGIT_BIASES, description="By token id.")
    stop_token_ids: list[int] = or_empty(list, max_length=1024)
    ignore_eos: bool = False
    logprobs: int | None = Field(
        None, ge=0, le=MAX_LOGPROBS, description="Each token's logprob, and the N likeliest."
    )
    truncate: bool = Field(False, description="Drop the oldest prompt tokens to fit the context.")
    regex: Text | None = Field(None, description="The whole reply matches this.")
    allowed_texts: list[Text] | None = Field(
        None,
        min_length=1,
        max_length=MAX_GRAMMAR_CHARACTERS // 4,  # each takes its quotes, a comma and a space
        fail_fast=True,
        description="The reply is one of these.",
    )
    timeout: float | None = Field(None, gt=0, le=1e7, description="In seconds.")
    stream: bool = Field(False, description="Answer in server-sent events.")

    # What only other dialects can ask for.
    internal = (
        *TextInput.internal,
        *("copies", "default_max_tokens", "keep_last", "score_prompt", "only_score"),
        *("reasoning_budget", "stops_at_context"),
    )
    copies: SkipJsonSchema[int] = 1  # replies for each prompt
    default_max_tokens: SkipJsonSchema[int | None] = DEFAULT_MAX_TOKENS  # None fills the context
    keep_last: SkipJsonSchema[int | None] = None  # the prompt is cut to its last so many tokens
    score_prompt: SkipJsonSchema[bool] = False
    only_score: SkipJsonSchema[bool] = False  # generate nothing
    reasoning_budget: SkipJsonSchema[int | None] = None  # tokens, after which the answer must begin
    stops_at_context: SkipJsonSchema[bool] = False  # so `max_tokens` need not fit the context

    @property
    def has_grammar(self) -> bool:
        return any(each is not None for each in (self.json_schema, self.regex, self.allowed_texts))

    @model_validator(mode="after")
    def _check_alternatives(self, info: ValidationInfo) -> Self:
        if len(given := self._given(info, "prompt", "prompts", "messages")) != 1:
            got = " and ".join(given) or "none"
            raise ValueError(f"send one of `prompt`, `prompts` and `messages`; received {got}")
        if len(given := self._given(info, "json_schema", "regex", "allowed_texts")) > 1:
            raise ValueError(f"send only one of {' and '.join(given)}")
        if given and self.callable_tools and self.json_schema is None:
            raise ValueError(f"`tools` cannot go with {given[0]}")
        if given and self.ignore_eos:
            raise ValueError(f"`ignore_eos` cannot go with {given[0]}, whose reply ends in EOS")
        if self.suffix is not None and self.messages:
            raise ValueError("`suffix` needs the text before it in `prompt`, and not a chat")
        if self.suffix is not None and self.truncate:
            raise ValueError("`truncate` cannot go with `suffix`: send less of the text around it")
        return self


class TokenizeRequest(TextInput):
    synonyms = {"text": "prompt"}

    prompt: Text | None = Field(None, description="`text` is the same field.")
    pieces: bool = Field(False, description="Also give each token's text and character offsets.")

    @model_validator(mode="after")
    def _check_alternatives(self, info: ValidationInfo) -> Self:
        if len(self._given(info, "prompt", "messages")) != 1:
            raise ValueError("send one of `prompt` and `messages`")
        return self


class DetokenizeRequest(Strict):
    synonyms = {"token_ids": "tokens"}

    model: Text | None = None
    tokens: TokenIds = Field(description="`token_ids` is the same field.")
