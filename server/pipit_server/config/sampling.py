"""The fields of a request for which each model has its own defaults."""

from typing import Annotated, Any

from pydantic import Field, Tag

from pipit_server.validation import Strict, by_json_type, or_empty

MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024

_Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]
_Stops = Annotated[
    Annotated[_Stop, Tag("<str>")]
    | Annotated[list[_Stop], Field(max_length=MAX_STOPS), Tag("<list>")],
    by_json_type("a string or a list of strings"),
]


def _by_model(neutral: float, least: float, most: float | None, meaning: str) -> Any:
    """OpenAPI is told no default, since a client that is generated from it would send that."""
    return Field(
        neutral,
        ge=least,
        le=most,
        description=f"{meaning} Default: the model's, in `/info`.",
        json_schema_extra=_drop_default,
    )


def _drop_default(schema: dict[str, Any]) -> None:
    del schema["default"]


class SamplingFields(Strict):
    max_tokens: int | None = Field(
        None,
        ge=1,
        description="Default: 64, or the room left if less; for a chat or a structured reply, "
        "the room left. `max_new_tokens` is the same field.",
    )
    temperature: float = _by_model(1.0, 0, 1e6, "0 is greedy.")
    top_k: int = _by_model(0, -1, None, "Keep the k likeliest tokens. 0 and -1 are off.")
    top_p: float = _by_model(1.0, 0, 1, "Then keep this share of the probability.")
    min_p: float = _by_model(0.0, 0, 1, "Then drop those below this share of the best.")
    repetition_penalty: float = _by_model(1.0, 1e-3, 1e3, "Counts the prompt too.")
    presence_penalty: float = _by_model(0.0, -2, 2, "For a token that the reply holds.")
    frequency_penalty: float = _by_model(0.0, -2, 2, "For each time that the reply holds it.")
    stop: _Stops = or_empty(list, description="Ends the reply, and is cut from its text.")
