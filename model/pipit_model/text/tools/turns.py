"""A conversation, and the ways to recast it for a template that would refuse or skip a part."""

from collections.abc import Iterator, Mapping, Sequence
from enum import Flag, auto
from itertools import groupby
from typing import Any, NamedTuple

from pipit_model.text.tools.arguments import as_json
from pipit_model.text.tools.syntax import Syntax

Fields = dict[str, Any]

# Small models copy any other tag that they see here, or call a function for a greeting.
_BUILT_IN = """\
{system} Answer greetings, general questions and writing tasks yourself, in plain words.

For what you cannot know or do yourself, you have these functions:
{tools}

Only if a function fits the request, call it like this:
{example}"""
_AFTER_RESULTS = "Use this to answer my question."


class PastCall(NamedTuple):
    id: str  # nine letters and digits, as Mistral's templates demand
    name: str
    arguments: Fields


class Turn(NamedTuple):
    role: str
    content: str
    reasoning: str = ""
    calls: tuple[PastCall, ...] = ()
    answers: PastCall | None = None  # the call whose result it is


class Chat(NamedTuple):
    turns: Sequence[Turn]
    tools: Sequence[Fields] = ()  # in OpenAI's form
    switches: Mapping[str, bool] = {}
    begun: str = ""  # the start of the reply, which the model continues


class Repair(Flag):
    """From the mildest to the most drastic, which is the order in which they are tried."""

    SYSTEM_FIRST = auto()  # all system turns become one, at the start
    ALTERNATE = auto()  # neighbours of one role become one turn, and the user begins
    TEXT_BEFORE_CALLS = auto()  # what the assistant said beside its calls is set apart from them
    CALLS_AS_TEXT = auto()
    RESULTS_AS_TEXT = auto()
    SYSTEM_AS_USER = auto()
    TOOLS_AS_TEXT = auto()
    ONE_TURN = auto()  # the user recites the whole conversation


def recast(chat: Chat, repairs: Repair, syntax: Syntax, *, system_goes_last: bool) -> Chat:
    turns = list(chat.turns if syntax.separator else _one_call_a_turn(chat.turns))
    tools = chat.tools
    if Repair.SYSTEM_FIRST in repairs:
        turns = _system_first(turns)
    if Repair.TOOLS_AS_TEXT in repairs and tools:
        turns, tools = _tools_as_text(turns, tools, syntax), ()
    if repairs & (Repair.CALLS_AS_TEXT | Repair.ONE_TURN):
        turns = [_calls_as_text(turn, syntax) for turn in turns]
    if Repair.TEXT_BEFORE_CALLS in repairs and not syntax.is_marked:
        turns = list(_calls_alone(turns))
    if Repair.RESULTS_AS_TEXT in repairs:
        turns = list(_results_as_text(turns))
    if Repair.SYSTEM_AS_USER in repairs:
        turns = _system_as_user(_system_first(turns), in_last=system_goes_last)
    if Repair.ALTERNATE in repairs:
        turns = _alternating(turns)
    if Repair.ONE_TURN in repairs:
        turns = [Turn("user", _joined(*(f"{turn.role}: {turn.content}" for turn in turns)))]
    return chat._replace(turns=turns, tools=tools)


def split_system(turns: Sequence[Turn]) -> tuple[str, Sequence[Turn]]:
    """The text of a system turn at the start, if there is one, and the turns after it."""
    return (turns[0].content, turns[1:]) if turns[0].role == "system" else ("", turns)


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _one_call_a_turn(turns: Sequence[Turn]) -> Iterator[Turn]:
    """Each of several calls is followed by its own result."""
    split = {call.id for turn in turns if turn.calls[1:] for call in turn.calls}
    results = {turn.answers.id: turn for turn in turns if turn.answers}
    for turn in turns:
        for at, call in enumerate(turn.calls if turn.calls[1:] else ()):
            yield (Turn(turn.role, "") if at else turn)._replace(calls=(call,))
            yield from filter(None, [results.get(call.id)])
        if not turn.calls[1:] and not (turn.answers and turn.answers.id in split):
            yield turn


def _system_first(turns: list[Turn]) -> list[Turn]:
    texts = [turn.content for turn in turns if turn.role == "system"]
    others = [turn for turn in turns if turn.role != "system"]
    return [Turn("system", _joined(*texts)), *others] if texts else turns


def _tools_as_text(turns: list[Turn], tools: Sequence[Fields], syntax: Syntax) -> list[Turn]:
    system, others = split_system(turns)
    text = _BUILT_IN.format(
        system=system or "You are a helpful assistant.",
        tools="\n".join(as_json(tool["function"]) for tool in tools),
        example=syntax.write([("function_name", '{"argument": "value"}')]),
    )
    return [Turn("system", text), *others]


def _calls_as_text(turn: Turn, syntax: Syntax) -> Turn:
    if not turn.calls:
        return turn
    written = syntax.write([(call.name, as_json(call.arguments)) for call in turn.calls])
    return turn._replace(content="\n".join(filter(None, (turn.content, written))), calls=())


def _calls_alone(turns: list[Turn]) -> Iterator[Turn]:
    """A call without a marker is the whole of its turn."""
    for turn in turns:
        if turn.calls and turn.content:
            yield from (turn._replace(calls=()), Turn(turn.role, "", calls=turn.calls))
        else:
            yield turn


def _results_as_text(turns: list[Turn]) -> Iterator[Turn]:
    def line(result: Turn) -> str:
        source = f"The function {result.answers.name}" if result.answers else "A function"
        return f"{source} returned: {result.content}"

    for are_results, group in groupby(turns, lambda turn: turn.role == "tool"):
        if are_results:
            yield Turn("user", "\n".join([*map(line, group), _AFTER_RESULTS]))
        else:
            yield from group


def _system_as_user(turns: list[Turn], *, in_last: bool) -> list[Turn]:
    system, others = split_system(turns)
    if not (places := [at for at, turn in enumerate(others) if turn.role == "user"]):
        return [Turn("user", system), *others]
    at = places[-1 if in_last else 0]
    return [*others[:at], Turn("user", _joined(system, others[at].content)), *others[at + 1 :]]


def _alternating(turns: list[Turn]) -> list[Turn]:
    merged: list[Turn] = []
    for role, group in groupby(turns, lambda turn: turn.role):
        if role not in ("system", "user") and (not merged or merged[-1].role == "system"):
            merged.append(Turn("user", ""))
        if role == "tool":
            merged += group
            continue
        _, texts, thoughts, calls, _ = zip(*group, strict=True)
        all_calls = tuple(call for some in calls for call in some)
        merged.append(Turn(role, _joined(*texts), _joined(*thoughts), all_calls))
    return merged
