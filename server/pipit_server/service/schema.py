"""The text requests of the native API. Every dialect and transport translates into these."""

from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, Tag, field_validator, model_validator

from pipit_model.sampling import MAX_LOGIT_BIASES, MAX_LOGPROBS, MAX_SEED
from pipit_server.service.validation import Strict, Text, too_long

MAX_TOKEN_IDS = 1_000_000
MAX_PROMPTS = 1024
MAX_MESSAGES = 10_000
MAX_CHAT_CHARACTERS = 4 << 20  # what a REST body can hold
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
MAX_GRAMMAR_CHARACTERS = 256 * 1024


def _by_kind(expected: str) -> Discriminator:
    """Picks a union's branch by JSON type, so that an error speaks only of the one meant."""
    return Discriminator(
        lambda value: f"<{type(value).__name__}>",
        custom_error_type="kind",
        custom_error_message=f"must be {expected}",
    )


# Ids are held against the vocabulary once the model is known.
TokenIds = Annotated[list[int], Field(max_length=MAX_TOKEN_IDS, fail_fast=True)]
Prompt = Annotated[
    Annotated[Text, Tag("<str>")] | Annotated[TokenIds, Tag("<list>")],
    _by_kind("text or a list of token ids"),
]
_Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]
_Stops = Annotated[
    Annotated[_Stop, Tag("<str>")]
    | Annotated[list[_Stop], Field(max_length=MAX_STOPS), Tag("<list>")],
    _by_kind("a string or a list of strings"),
]
_Biases = dict[
    Annotated[str, Field(pattern=r"^-?[0-9]{1,30}$")], Annotated[float, Field(ge=-100, le=100)]
]


class Message(Strict):
    role: Literal["system", "user", "assistant", "tool"]
    content: Text


class SamplingFields(Strict):
    """The fields for which a model's config table may set other defaults."""

    max_tokens: int | None = Field(
        None,
        ge=1,
        description="Default: 64, or the room left if less; for a chat, the room left. "
        "`max_new_tokens` is the same field.",
    )
    temperature: float = Field(1.0, ge=0, le=1e6, description="0 is greedy.")
    top_k: int = Field(0, ge=-1, description="Keep the k likeliest tokens. 0 and -1 are off.")
    top_p: float = Field(1.0, ge=0, le=1, description="Then keep this share of the probability.")
    min_p: float = Field(
        0.0, ge=0, le=1, description="Then drop those below this share of the best."
    )
    repetition_penalty: float = Field(1.0, ge=1e-3, le=1e3, description="Counts the prompt too.")
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    stop: _Stops = Field([], description="Ends the reply, and is cut from its text.")


class _TextInput(Strict):
    model: Text | None = Field(None, description="Default: the first that can take this input.")
    messages: list[Message] | None = Field(
        None, min_length=1, max_length=MAX_MESSAGES, fail_fast=True, description="A chat."
    )
    chat_template_kwargs: dict[Text, bool] = Field(
        {}, max_length=16, description="Switches of the chat template, such as `enable_thinking`."
    )
    parse_special: bool = Field(True, description="false reads `<|endoftext|>` as plain text.")
    add_special_tokens: bool = Field(True, description="Add BOS to text, if the tokenizer does.")

    @field_validator("messages")
    @classmethod
    def _check_length(cls, messages: list[Message]) -> list[Message]:
        if (size := sum(len(message.content) for message in messages)) > MAX_CHAT_CHARACTERS:
            raise too_long("`messages`", size, "characters", MAX_CHAT_CHARACTERS, "messages")
        return messages

    def _given(self, *names: str) -> list[str]:
        return [f"`{name}`" for name in names if getattr(self, name) is not None]


class GenerateRequest(SamplingFields, _TextInput):
    synonyms = {"max_new_tokens": "max_tokens"}

    prompt: Prompt | None = Field(None, description="Text, or a list of token ids.")
    prompts: list[Prompt] | None = Field(
        None,
        min_length=1,
        max_length=MAX_PROMPTS,
        fail_fast=True,
        description="Several prompts, each answered as if it were sent alone.",
    )
    seed: int | None = Field(None, ge=0, le=MAX_SEED, description="Default: drawn, and reported.")
    logit_bias: _Biases = Field({}, max_length=MAX_LOGIT_BIASES, description="By token id.")
    stop_token_ids: Annotated[list[int], Field(max_length=1024)] = Field([])
    ignore_eos: bool = False
    logprobs: int | None = Field(
        None, ge=0, le=MAX_LOGPROBS, description="Each token's logprob, and the N likeliest."
    )
    truncate: bool = Field(False, description="Drop the oldest prompt tokens to fit the context.")
    json_schema: dict[str, Any] | None = Field(
        None, description="The reply is JSON that fits this."
    )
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

    @model_validator(mode="after")
    def _check_alternatives(self) -> Self:
        if len(given := self._given("prompt", "prompts", "messages")) != 1:
            got = " and ".join(given) or "none"
            raise ValueError(f"send one of `prompt`, `prompts` and `messages`; received {got}")
        if len(given := self._given("json_schema", "regex", "allowed_texts")) > 1:
            raise ValueError(f"send only one of {' and '.join(given)}")
        if given and self.ignore_eos:
            raise ValueError(f"`ignore_eos` cannot go with {given[0]}, whose reply ends in EOS")
        return self


class TokenizeRequest(_TextInput):
    synonyms = {"text": "prompt"}

    prompt: Text | None = Field(None, description="`text` is the same field.")
    pieces: bool = Field(False, description="Also give each token's text and character offsets.")

    @model_validator(mode="after")
    def _check_alternatives(self) -> Self:
        if len(self._given("prompt", "messages")) != 1:
            raise ValueError("send one of `prompt` and `messages`")
        return self


class DetokenizeRequest(Strict):
    synonyms = {"token_ids": "tokens"}

    model: Text | None = None
    tokens: TokenIds = Field(description="`token_ids` is the same field.")
