"""Finds what a template leaves out of a conversation, in one pass over the text that it wrote."""

import secrets
from typing import NamedTuple

from pipit_model.text.tools.turns import Chat, Fields, Repair, Turn

_FIRST = 10_000_000  # so that all the numbers have one length
_DIGITS = len(str(_FIRST))


class ChatPart(NamedTuple):
    name: str
    repairs: Repair  # those that may help if a template leaves this part out


_TURNS = {
    "system": ChatPart("a system turn", Repair.SYSTEM_FIRST | Repair.SYSTEM_AS_USER),
    "user": ChatPart("a user turn", Repair.ALTERNATE),
    "assistant": ChatPart("an assistant turn", Repair.ALTERNATE),
    "tool": ChatPart("a tool's result", Repair.RESULTS_AS_TEXT),
}
_BESIDE_CALLS = ChatPart("the text beside a call", Repair.TEXT_BEFORE_CALLS | Repair.CALLS_AS_TEXT)
_CALL = ChatPart("a call", Repair.CALLS_AS_TEXT)
_TOOL = ChatPart("a tool", Repair.TOOLS_AS_TEXT)


class MarkedChat:
    """A copy of a chat whose texts, calls and tools each end in a number that nothing else has.

    Searching for the texts themselves would be slow, and would miss those that a template escapes.
    """

    def __init__(self, chat: Chat) -> None:
        self._mark = new_mark()
        self._parts: list[ChatPart] = []
        turns, tools = list(map(self._turn, chat.turns)), list(map(self._tool, chat.tools))
        self.chat = chat._replace(turns=turns, tools=tools)

    def missing_from(self, text: str) -> set[ChatPart]:
        found = {after[:_DIGITS] for after in text.split(self._mark)[1:]}
        return {part for at, part in enumerate(self._parts) if str(_FIRST + at) not in found}

    def _marked(self, text: str, part: ChatPart) -> str:
        self._parts.append(part)
        return f"{text}{self._mark}{_FIRST + len(self._parts) - 1}"

    def _turn(self, turn: Turn) -> Turn:
        part = _BESIDE_CALLS if turn.calls else _TURNS[turn.role]
        calls = list(turn.calls)
        # A template that shows the first and the last call is trusted with those between.
        for at in {0, len(calls) - 1} if calls else ():
            calls[at] = calls[at]._replace(name=self._marked(calls[at].name, _CALL))
        content = turn.content and self._marked(turn.content, part)
        return Turn(turn.role, content, turn.reasoning, tuple(calls), turn.answers)

    def _tool(self, tool: Fields) -> Fields:
        function = tool["function"]
        return tool | {"function": function | {"name": self._marked(function["name"], _TOOL)}}


def new_mark() -> str:
    """A random number, since digits survive any escaping and any change of case."""
    return f"1{secrets.randbelow(10**18):018}"
