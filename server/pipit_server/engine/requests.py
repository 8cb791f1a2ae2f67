"""What goes into an engine and what comes out. The front end shares these, so no torch."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipit_model.sampling import SamplingParams

# "error": the logits were not finite, unless a reason is given.
# "rejected": the request's grammar is at fault.
Finish = Literal["stop", "length", "error", "rejected"]


class Grammar(NamedTuple):
    kind: Literal["json_schema", "regex", "allowed_texts"]
    source: str  # the pattern, or the JSON of the schema or of the list of texts


@dataclass(frozen=True)
class Request:
    """All of a sequence's state. With `output_ids`, it goes on exactly where it left off."""

    id: int
    prompt_ids: list[int]
    max_tokens: int  # in all, counting output_ids
    sampling: SamplingParams = field(default_factory=SamplingParams)
    stop_token_ids: frozenset[int] = frozenset()
    output_ids: list[int] = field(default_factory=list)
    cache_salt: bytes = b""  # the caller: each has its own cached prefixes, and its own turns
    score_prompt: bool = False  # also report the logprobs of the prompt, from its second token
    grammar: Grammar | None = None


class Logprobs(NamedTuple):
    chosen: float
    top: list[tuple[int, float]]  # token id and logprob, likeliest first


class Started(NamedTuple):
    """A request has left the queue for the first time."""

    request_id: int
    at: float  # on time.monotonic(), which processes share
    cached_tokens: int


class Update(NamedTuple):
    request_id: int
    token_ids: list[int]
    logprobs: list[Logprobs]  # one for each token, if they were asked for
    prompt_logprobs: list[Logprobs]  # all of them, with the first token
    finish: Finish | None
    reason: str = ""  # for an error or a rejection


class StepReport(NamedTuple):
    started: list[Started]
    updates: list[Update]
    batch_size: int  # sequences in the step
    preemptions: int
    running: int
    kv_usage: float  # the share of pages that running sequences hold


class ClassifierRequest(NamedTuple):
    id: int
    inputs: NDArray[np.float32]  # [N, ...], preprocessed
    caller: str = ""  # callers take turns


class ClassifierReport(NamedTuple):
    started: list[int]  # requests that have left the queue
    at: float  # when, on time.monotonic()
    results: list[tuple[int, NDArray[np.float32]]]  # a request's id and its logits [N, outputs]
    batch_size: int  # items in a batch that this step began
    running: int
