"""What the engine's process and the grammars' processes agree on.

A grammar's process is sent the fields of a `Grammar`, and then one `Question` at a time.
It sends back each `Answer` in a pair with the bytes of memory that it has taken.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

CPU_SECONDS = 5  # for compiling, and for each mask
MEMORY_MIB = 128

Spelling = list[str | int]  # texts, and the ids of special tokens


class CallGrammar(NamedTuple):
    """lead NAME middle ARGUMENTS close (separator NAME middle ARGUMENTS close)... end"""

    schemas: dict[str, Any]  # of the arguments, by name
    lead: Spelling
    middle: Spelling
    close: Spelling
    separator: Spelling | None
    end: Spelling
    answer: Any  # the schema of an answer that may stand in place of the calls; or None
    strict: Sequence[str] = ()  # the tools whose schemas must be held whole
    notation: str = "json"  # of the arguments: json, xml or gemma
    quote: Sequence[str | int] = ()  # around a string, in Gemma's notation


class Progress(NamedTuple):
    reply: Sequence[int]  # all of it, so that a new process can take over from one that was killed
    drafted: list[int]  # guesses at the next tokens


class Outlook(NamedTuple):
    """What a sequence's grammar says of its next tokens."""

    # The usual spelling of any text that is forced next. The model may yet choose another, such as
    # a token that goes on past the end of that text. The drafter's guesses may follow.
    forced: list[int]
    masks: list[bytes]  # for the next token, and for the one after each of `forced`


class Failure(NamedTuple):
    finish: Literal["rejected", "error", "stop"]  # the last is how a reply ends without an EOS
    reason: str  # a rejection's is for the caller, and an error's for the log


# For each sequence under the grammar, or None if it needs no mask now.
Question = dict[int, Progress | None]
# It covers each reply in the question. After a failure of the whole answer, the process ends.
Answer = dict[int, Outlook | Failure] | Failure
