"""The fields of a request for which a model's config table may set other defaults."""

from typing import Annotated

from pydantic import Field, Tag

from pipit_server.validation import Strict, by_json_type

MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024

_Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]
_Stops = Annotated[
    Annotated[_Stop, Tag("<str>")]
    | Annotated[list[_Stop], Field(max_length=MAX_STOPS), Tag("<list>")],
    by_json_type("a string or a list of strings"),
]


class SamplingFields(Strict):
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
