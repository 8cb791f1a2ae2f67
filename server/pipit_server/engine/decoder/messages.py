"""What goes into an engine and what comes out. The front end shares these."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import repeat
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from pipit_model.kernels.sampling import SamplingParams
from pipit_server.engine.facts import Facts
from pipit_server.engine.limits import EngineLimits, EngineOptions

if TYPE_CHECKING:
    from pipit_model.decoders.checkpoint import DecoderCheckpoint

# "error": the logits were not finite, unless a reason is given.
# "rejected": the request's grammar is at fault.
Finish = Literal["stop", "length", "error", "rejected"]


class DecoderRecipe(NamedTuple):
    checkpoint: "DecoderCheckpoint"
    options: EngineOptions
    base_version: str  # of the weights, leaving out an adapter that is not merged into them
    drawable: int  # the size of the tokenizer, beyond which a model's vocabulary may be padded
    pickled_tokenizer: bytes  # only for grammars
    eos_token_ids: frozenset[int]
    draft: "DecoderCheckpoint | None"

    @property
    def shared_as(self) -> Hashable:
        """Models for which this is equal share one engine."""
        return self.base_version, self.options, self.drawable, self.draft and self.draft.files


@dataclass(frozen=True)
class DecoderFacts(Facts):
    kernels: str
    deterministic: bool
    limits: EngineLimits

    @property
    def promises(self) -> tuple[object, ...]:
        return self.device, self.dtype, self.kernels, self.limits.context_length


class Grammar(NamedTuple):
    kind: Literal["json_schema", "regex", "allowed_texts", "tools"]
    source: str  # the pattern, or the JSON of the schema, of the list of texts or of a CallGrammar
    is_mended: bool = False  # whoever reads a schema's reply doubles its stray backslashes


@dataclass
class Request:
    """All of a sequence's state. With `output_ids`, it goes on exactly where it left off."""

    id: int
    prompt_ids: list[int]
    max_tokens: int  # in all, counting output_ids
    sampling: SamplingParams = field(default_factory=SamplingParams)
    stop_token_ids: frozenset[int] = frozenset()
    output_ids: list[int] = field(default_factory=list)
    caller: str = ""  # callers share no cached prefixes, and take turns in the queue
    score_prompt: bool = False  # also report the logprobs of the prompt, from its second token
    grammar: Grammar | None = None
    free_tokens: int = 0  # how many of output_ids came before the grammar took over
    only_checks: bool = False  # it ends as soon as its grammar is found to be usable
    model: int = 0  # a base and its adapters share an engine, and are kept apart like callers


class Logprobs(NamedTuple):
    chosen: float
    top: list[tuple[int, float]]  # token id and logprob, likeliest first


class Started(NamedTuple):
    """A request has left the queue, as it does again after a preemption."""

    request_id: int
    model: int
    at: float  # on time.monotonic(), which processes share
    cached_tokens: int


class Update(NamedTuple):
    request_id: int
    model: int
    token_ids: list[int]
    logprobs: list[Logprobs]  # one for each token, if they were asked for
    prompt_logprobs: list[Logprobs]  # of the whole prompt, in the update that has the first token
    finish: Finish | None
    reason: str = ""  # for an error or a rejection
    guessed: int = 0  # how many guesses the step checked; each right one adds to `token_ids`


class StepReport(NamedTuple):
    started: list[Started]
    updates: list[Update]
    batch_size: int  # sequences in the step
    preempted: list[int]  # the model of each
    running: int
    kv_usage: float  # the share of pages that running sequences hold

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the updates as columns, because pickle calls Python for each named tuple."""
        return _from_columns, (self.started, tuple(zip(*self.updates, strict=True)), *self[2:])


def _from_columns(started: list[Started], columns: tuple[Any, ...], *rest: Any) -> StepReport:
    updates = map(tuple.__new__, repeat(Update), zip(*columns, strict=True))  # outruns `_make`
    return StepReport(started, list(updates), *rest)
