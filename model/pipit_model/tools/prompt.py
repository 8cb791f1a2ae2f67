"""Writes a conversation with tools through a template, and supplies what that leaves out."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from pipit_model.tokenizer import TextError
from pipit_model.tokenizer.chat import ChatTemplate, Guard
from pipit_model.tokenizer.encoders import any_of
from pipit_model.tools import SYNTAXES
from pipit_model.tools.hermes import HERMES

Fields = dict[str, Any]

_THINKING = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
# Small models copy any other tag that they see here, or call a function for a greeting.
_BUILT_IN = """\
{system} Answer greetings, general questions and writing tasks yourself, in plain words.

For what you cannot know or do yourself, you have these functions:
{tools}

Only if a function fits the request, call it like this:
{example}"""
_RESULT = "The function {name} returned: {result}"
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


class ChatPrompter:
    """It finds out what the template shows by trying it."""

    def __init__(self, template: ChatTemplate, syntax: str = "auto") -> None:
        self._template, source = template, template.source.replace('\\"', '"')
        found = (own for own in SYNTAXES.values() if all(sign in source for sign in own.signs))
        known = next(found, None) if syntax == "auto" else SYNTAXES.get(syntax)
        self.syntax = known or HERMES
        markers = source + "".join(template.tokenizer.added)
        self.thinking = next((pair for pair in _THINKING if pair[1] in markers), None)

        # A template's own instructions are of no use if they ask for a syntax that we cannot read.
        self._tools_go = "built-in"
        self._shows_calls = self._shows_results = known is not None
        question, call = Turn("user", "Hi"), PastCall("000000000", "probe_a", {"probe_b": 1})
        tool = {"name": "probe_a", "description": "", "parameters": {"type": "object"}}
        offer = Chat([question], [{"type": "function", "function": tool}])
        for self._tools_go in ("tools", "xml_tools", "system", "built-in")[0 if known else -1 :]:
            if self._shows(offer, "probe_a"):
                break
        turns = [
            question,
            Turn("assistant", "", "", (call,)),
            Turn("tool", "probe_c", answers=call),
        ]
        for self._shows_calls, self._shows_results in _WAYS[0 if known else -1 :]:
            if self._shows(offer._replace(turns=turns), "probe_b", "probe_c"):
                break

    @property
    def is_built_in(self) -> bool:
        return self._tools_go == "built-in"

    def encode_in_parts(self, chat: Chat) -> Iterator[list[int]]:
        guard = Guard(self._template.tokenizer)
        return guard.encode_in_parts(self._render_whole(chat, guard) + guard.hide(chat.begun))

    def _render_whole(self, chat: Chat, guard: Guard) -> str:
        try:
            return self._checked(chat, self._render(chat, guard))
        except TextError:
            if not any(turn.role == "system" for turn in chat.turns[1:]):
                raise
        # Many templates take a system turn only at the start.
        system = "\n\n".join(turn.content for turn in chat.turns if turn.role == "system")
        turns = [Turn("system", system), *(turn for turn in chat.turns if turn.role != "system")]
        return self._checked(chat, self._render(chat._replace(turns=turns), guard))

    def _checked(self, chat: Chat, text: str) -> str:
        wanted = Counter(tool["function"]["name"] for tool in chat.tools)
        wanted.update(call.name for turn in chat.turns for call in turn.calls)
        if wanted and (missing := wanted - Counter(any_of(wanted).findall(text))):
            raise TextError(f"the chat template left out the tool {min(missing)}, or a call to it")
        return text

    def _shows(self, chat: Chat, *words: str) -> bool:
        try:
            text = self._render(chat, Guard(self._template.tokenizer))
        except TextError:
            return False
        return all(word in text for word in words)

    def _render(self, chat: Chat, guard: Guard) -> str:
        turns = chat.turns if self.syntax.separator else list(_one_call_a_turn(chat.turns))
        messages, variables = list(self._messages(turns, guard)), dict[str, Any](chat.switches)
        tools = guard.hide_all(list(chat.tools))
        if tools and self._tools_go in ("tools", "xml_tools"):
            variables[self._tools_go] = tools
        elif tools:
            functions = [tool["function"] for tool in tools]
            if messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": ""})
            if self._tools_go == "system":
                messages[0]["tools"] = _as_json(functions)
            else:
                example = self.syntax.write([("function_name", '{"argument": "value"}')])
                messages[0]["content"] = _BUILT_IN.format(
                    system=messages[0]["content"] or "You are a helpful assistant.",
                    tools="\n".join(map(_as_json, functions)),
                    example=example,
                )
        return self._template.render(messages, variables)

    def _messages(self, turns: Sequence[Turn], guard: Guard) -> Iterator[Fields]:
        for are_results, group in groupby(turns, lambda turn: turn.answers is not None):
            if are_results and not self._shows_results:
                results = (
                    _RESULT.format(
                        name=turn.answers.name, result=guard.hide(turn.content, tags=True)
                    )
                    for turn in group
                    if turn.answers
                )
                yield {"role": "user", "content": "\n".join([*results, _AFTER_RESULTS])}
            else:
                yield from (self._message(turn, guard) for turn in group)

    def _message(self, turn: Turn, guard: Guard) -> Fields:
        message: Fields = {"role": turn.role}
        message["content"] = guard.hide(turn.content, tags=turn.role == "tool")
        if turn.reasoning:
            message |= dict.fromkeys(("reasoning_content", "reasoning"), guard.hide(turn.reasoning))
        if turn.answers:
            message |= {"tool_call_id": turn.answers.id, "name": turn.answers.name}
        calls = [(own.id, own.name, guard.hide_all(own.arguments)) for own in turn.calls]
        if calls and self._shows_calls:
            message["tool_calls"] = [
                {"id": own_id, "type": "function", "function": {"name": name, "arguments": values}}
                for own_id, name, values in calls
            ]
        elif calls:
            written = self.syntax.write([(name, _as_json(values)) for _, name, values in calls])
            message["content"] = "\n".join(filter(None, (message["content"], written)))
        return message


# Whether past calls, and their results, are left to the template. The first that works is used.
_WAYS = ((True, True), (False, True), (False, False))
_as_json: Callable[[Any], str] = json.JSONEncoder(ensure_ascii=False).encode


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
