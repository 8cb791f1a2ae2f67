"""What a text call takes, and its translation into the native API's fields."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from datetime import date
from decimal import Decimal
from typing import Any, Literal, NotRequired, TypedDict

from pipit_client.errors import InvalidRequest


class Message(TypedDict):
    role: Literal["system", "user", "assistant", "tool"]
    content: str
    reasoning: NotRequired[str]
    tool_calls: NotRequired[Sequence[Mapping[str, Any]]]
    tool_call_id: NotRequired[str]  # in a tool's turn


OnError = Literal["fail", "skip"]
Prompt = str | Sequence[int]
Chat = Sequence[Message | Mapping[str, Any]]


class GenerateOptions(TypedDict, total=False):
    """The fields of POST /generate. One that is left out, or None, takes the server's default."""

    suffix: str | None
    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    logprobs: int | None
    truncate: bool | None
    parse_special: bool | None
    add_special_tokens: bool | None
    chat_template_kwargs: Mapping[str, bool] | None
    json_schema: Mapping[str, Any] | None
    regex: str | None
    allowed_texts: Sequence[str] | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: Literal["auto", "none", "required"] | Mapping[str, Any] | None
    parallel_tool_calls: bool | None


class _TextOptions(TypedDict, total=False):
    truncate: bool | None
    truncation_direction: Literal["left", "right"] | None
    prompt_name: str | None


class EmbedOptions(_TextOptions, total=False):
    """The options of POST /embed."""

    normalize: bool | None
    dimensions: int | None


class RerankOptions(_TextOptions, total=False):
    """The options of POST /rerank."""

    raw_scores: bool | None
    top_n: int | None


class ClassifyTextOptions(TypedDict, total=False):
    """The options of POST /classify."""

    top_k: int | None
    logits: bool | None
    on_error: OnError | None
    truncate: bool | None


def text_fields(prompt: Prompt | Chat, **others: Any) -> dict[str, Any]:
    """Sends `prompt` as `messages` if it is a list of mappings, and else as it is."""
    value = plain(prompt)
    is_list = isinstance(value, list)
    if is_list and any(isinstance(item, str) for item in value):
        raise InvalidRequest("a prompt is one text, token ids or a chat, not a list of texts")
    name = "messages" if is_list and any(isinstance(item, dict) for item in value) else "prompt"
    return {name: value} | given(others)


def generate_fields(
    prompt: Prompt | Chat, model: str | None, options: Mapping[str, Any]
) -> dict[str, Any]:
    _check_names(options, GenerateOptions)
    return text_fields(prompt, model=model, **options)


def encoder_fields(
    texts: str | Iterable[Any], options: Mapping[str, Any], kind: type, **others: Any
) -> dict[str, Any]:
    """`kind` is the TypedDict of the options that the call accepts."""
    _check_names(options, kind)
    if not isinstance(texts, Iterable) or isinstance(texts, bytes | Mapping):
        raise InvalidRequest(f"`texts` must be a text or several, not {type(texts).__name__}")
    return given({"texts": [texts] if isinstance(texts, str) else list(texts), **options, **others})


def _check_names(options: Mapping[str, Any], kind: type) -> None:
    known = kind.__annotations__
    if unknown := options.keys() - known.keys():
        name = min(unknown)
        nearest = difflib.get_close_matches(name, known, n=1)
        hint = f"did you mean `{nearest[0]}`?" if nearest else f"the options are {', '.join(known)}"
        raise InvalidRequest(f"unknown option `{name}`; {hint}", name)


def given(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that are not None, as JSON values."""
    return {name: plain(value) for name, value in options.items() if value is not None}


def plain(value: Any) -> Any:
    """As JSON has it: tuples, arrays, tensors and their scalars become lists and numbers."""
    if type(value) in (str, int, float):
        return value
    if isinstance(value, date):
        # pandas' NaT, a missing time, is a date that does not equal itself.
        return value.isoformat().removesuffix("T00:00:00") if value == value else None
    if isinstance(value, Decimal):
        return float(value)
    if hasattr(value, "tolist"):
        kind = getattr(getattr(value, "dtype", None), "kind", "")
        listed = (value.astype("datetime64[us]") if kind == "M" else value).tolist()
        return plain(listed) if kind in ("M", "O") else listed
    if isinstance(value, Mapping):
        return {str(plain(key)): plain(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return list(map(plain, value))
    return value
