"""Finds what a template leaves out of a conversation, in one pass over the text that it wrote."""

import secrets

from pipit_model.tools.turns import Chat, Fields, Repair, Turn

_DIGITS = 7

_FOR_TURNS = {
    "system": Repair.SYSTEM_FIRST | Repair.SYSTEM_AS_USER,
    "tool": Repair.RESULTS_AS_TEXT,
}


class MarkedChat:
    """A copy of a chat, in which each text, call and tool ends in a number that nothing else has.

    Searching for the texts themselves would be slow, and would miss those that a template escapes.
    """

    def __init__(self, chat: Chat) -> None:
        self._mark = new_mark()
        self._parts: list[tuple[str, Repair]] = []  # each one's name, and what may bring it back
        turns, tools = list(map(self._turn, chat.turns)), list(map(self._tool, chat.tools))
        self.chat = chat._replace(turns=turns, tools=tools)

    def missing_from(self, text: str) -> list[tuple[str, Repair]]:
        found = {after[:_DIGITS] for after in text.split(self._mark)[1:]}
        return [part for at, part in enumerate(self._parts) if f"{at:0{_DIGITS}}" not in found]

    def _marked(self, text: str, name: str, repairs: Repair) -> str:
        self._parts.append((name, repairs))
        return f"{text}{self._mark}{len(self._parts) - 1:0{_DIGITS}}"

    def _turn(self, turn: Turn) -> Turn:
        repairs = _FOR_TURNS.get(turn.role, Repair.ALTERNATE)
        repairs = Repair.TEXT_BEFORE_CALLS | Repair.CALLS_AS_TEXT if turn.calls else repairs
        content = turn.content and self._marked(turn.content, f"a {turn.role} turn", repairs)
        calls = (
            call._replace(
                name=self._marked(call.name, f"a call to {call.name}", Repair.CALLS_AS_TEXT)
            )
            for call in turn.calls
        )
        return Turn(turn.role, content, turn.reasoning, tuple(calls), turn.answers)

    def _tool(self, tool: Fields) -> Fields:
        name = tool["function"]["name"]
        marked = self._marked(name, f"the tool {name}", Repair.TOOLS_AS_TEXT)
        return tool | {"function": tool["function"] | {"name": marked}}


def new_mark() -> str:
    """Digits, which pass through any escaping and any change of case."""
    return f"1{secrets.randbelow(10**18):018}"
