"""Writes a conversation through a template, and supplies whatever that leaves out."""

from collections.abc import Iterator
from functools import reduce
from operator import or_
from typing import Any

from pipit_model.text.chat import ChatTemplate, Guard
from pipit_model.text.tokenizer import TextError
from pipit_model.text.tools.arguments import GemmaArguments, as_json
from pipit_model.text.tools.declarations import with_plain_types
from pipit_model.text.tools.marks import MarkedChat, new_mark
from pipit_model.text.tools.reasoning import SWITCHES, ReasoningSwitch
from pipit_model.text.tools.syntax import HERMES, SYNTAXES
from pipit_model.text.tools.turns import Chat, Fields, PastCall, Repair, Turn, recast

_NONE = Repair(0)
# A template that raises does not say why, so any of these may help.
_FOR_REFUSALS = ~(Repair.TEXT_BEFORE_CALLS | Repair.ONE_TURN)
_PAST_AS_TEXT = Repair.CALLS_AS_TEXT | Repair.RESULTS_AS_TEXT


class ChatPrompter:
    """Learns what a template drops or refuses by rendering samples, and then each chat."""

    def __init__(self, template: ChatTemplate, syntax: str = "auto") -> None:
        self._template, source = template, template.source.replace('\\"', '"')
        found = (s for s in SYNTAXES.values() if all(sign in source for sign in s.signs))
        known = next(found, None) if syntax == "auto" else SYNTAXES.get(syntax)
        self.syntax = known or HERMES
        self._reasoning = ReasoningSwitch(template)
        self.thinking, self.can_think = self._reasoning.markers, self._reasoning.can_think
        self.switches = template.variables | {*SWITCHES}
        markup = source, self.syntax.write([("", "{}")]), *(self.thinking or ())
        self._tags = template.tokenizer.tag_pattern("".join(markup))

        # Tools go in a variable of this name, or else into the system message.
        self._tools_go, self._system_goes_last = "tools", False
        question, answer = Turn("user", "Hi"), Turn("assistant", "probe_b")
        text = self._try(Chat([Turn("system", "probe_a"), question, answer, question]), _NONE)
        self._system_goes_last = "probe_a" in text.partition("probe_b")[2]
        # A template's own instructions are of no use if they ask for a syntax that we cannot read.
        self._repairs = self._needed_for_tools() if known else Repair.TOOLS_AS_TEXT | _PAST_AS_TEXT
        # Some templates take a later system turn only while it is the last. Always moving it
        # keeps each prompt of a chat a prefix of the next, which the cache can then serve.
        if not self._try(Chat([question, Turn("system", "probe_a"), answer, question]), _NONE):
            self._repairs |= Repair.SYSTEM_FIRST

    @property
    def is_built_in(self) -> bool:
        return Repair.TOOLS_AS_TEXT in self._repairs

    def encode_in_parts(self, chat: Chat) -> Iterator[list[int]]:
        guard = Guard(self._template.tokenizer, self._tags)
        if self.syntax.arguments is GemmaArguments and not self.is_built_in:
            chat = chat._replace(tools=with_plain_types(chat.tools))
        chat = self._reasoning.apply(_guarded(chat, guard))
        repairs = self._needed_for(MarkedChat(chat))
        text = self._render(self._recast(chat, repairs), repairs)
        return guard.encode_in_parts(text + self._reasoning.ending(chat, text) + chat.begun)

    def _needed_for_tools(self) -> Repair:
        """The repairs that every chat gets. It also settles where the list of tools goes."""
        question, call = Turn("user", "Hi"), PastCall("000000000", "probe_a", {"probe_b": 1})
        tool = {"name": "probe_a", "description": "", "parameters": {"type": "object"}}
        offer, repairs = Chat([question], [{"type": "function", "function": tool}]), _NONE
        for self._tools_go in ("tools", "xml_tools", "system"):
            if "probe_a" in self._try(offer, _NONE):
                break
        else:
            repairs = Repair.TOOLS_AS_TEXT
        past = Turn("assistant", "", calls=(call,)), Turn("tool", "probe_c", answers=call)
        # Gemma 4 moves the words before a call behind its result, and then ends the model's turn.
        spoken = offer._replace(turns=[question, past[0]._replace(content="probe_d"), past[1]])
        if "probe_d" in self._try(spoken, repairs).partition("probe_c")[2]:
            repairs |= Repair.TEXT_BEFORE_CALLS
        for more in (_NONE, Repair.CALLS_AS_TEXT):
            text = self._try(offer._replace(turns=[question, *past]), repairs | more)
            if "probe_b" in text and "probe_c" in text:
                return repairs | more
        return repairs | _PAST_AS_TEXT

    def _needed_for(self, marked: MarkedChat) -> Repair:
        """Adds the mildest repair that may help, until the template shows the whole chat."""
        repairs, first_fault = self._repairs, None
        chat = self._recast(marked.chat, repairs)
        while True:
            try:
                if not (missing := marked.missing_from(self._render(chat, repairs))):
                    return repairs
                fault = TextError(
                    f"the chat template leaves out {min(part.name for part in missing)}"
                )
                helpful = reduce(or_, (part.repairs for part in missing), Repair.ONE_TURN)
            except TextError as refusal:
                fault, helpful = refusal, _FOR_REFUSALS
            first_fault = first_fault or fault
            for repair in helpful & ~repairs:
                changed = self._recast(marked.chat, repairs | repair)
                if changed != chat or repair is Repair.TEXT_BEFORE_CALLS:
                    chat, repairs = changed, repairs | repair
                    break
            else:
                raise first_fault

    def _try(self, chat: Chat, repairs: Repair) -> str:
        try:
            return self._render(self._recast(chat, repairs), repairs)
        except TextError:
            return ""

    def _recast(self, chat: Chat, repairs: Repair) -> Chat:
        return recast(chat, repairs, self.syntax, system_goes_last=self._system_goes_last)

    def _render(self, chat: Chat, repairs: Repair) -> str:
        messages, variables = list(map(_message, chat.turns)), dict[str, Any](chat.switches)
        if chat.tools and self._tools_go == "system":
            if messages[0]["role"] != "system":
                messages.insert(0, _message(Turn("system", "")))
            messages[0]["tools"] = as_json([tool["function"] for tool in chat.tools])
        elif chat.tools:
            variables[self._tools_go] = list(chat.tools)
        if Repair.TEXT_BEFORE_CALLS in repairs:
            return self._render_with_text_before_calls(messages, variables)
        return self._template.render(messages, variables)

    def _render_with_text_before_calls(self, messages: list[Fields], variables: Fields) -> str:
        """Inserts each turn's text before its calls. As a separate turn it could be refused."""
        mark, texts = new_mark(), {}
        for at, message in enumerate(messages):
            if message["content"] and "tool_calls" in message:
                texts[str(at)], message["content"] = message["content"], ""
                message["tool_calls"][0]["function"]["name"] += f"{mark}{at}{mark}"
        parts = self._template.render(messages, variables).split(mark)
        for at in range(1, len(parts), 2):
            before, opening, after = parts[at - 1].rpartition(self.syntax.opening)
            text = texts.pop(parts[at], "") if opening else ""
            parts[at - 1 : at + 1] = f"{before}{text}{opening}{after}", ""
        return "".join(parts)


class _Message(Fields):
    """Equal only to itself. Mistral's templates repeat the tools at each turn equal to the last."""

    __eq__, __ne__ = object.__eq__, object.__ne__


def _message(turn: Turn) -> Fields:
    message = _Message(role=turn.role, content=turn.content)
    if turn.reasoning:
        message.update(reasoning_content=turn.reasoning, reasoning=turn.reasoning)
    if turn.answers:
        message.update(tool_call_id=turn.answers.id, name=turn.answers.name)
    if turn.calls:
        message["tool_calls"] = [
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for call_id, name, arguments in turn.calls
        ]
    return message


def _guarded(chat: Chat, guard: Guard) -> Chat:
    """The chat with all the special tokens that its caller wrote hidden from the template."""

    def hidden_call(call: PastCall) -> PastCall:
        arguments = guard.hide_all(call.arguments)
        # Few calls change, and a copy of each would double the memory of a long chat.
        return call if arguments == call.arguments else call._replace(arguments=arguments)

    def hidden(turn: Turn) -> Turn:
        content = guard.hide(turn.content, tags=turn.role == "tool")
        calls = map(hidden_call, turn.calls)
        return Turn(turn.role, content, guard.hide(turn.reasoning), tuple(calls), turn.answers)

    turns, tools = list(map(hidden, chat.turns)), guard.hide_all(list(chat.tools))
    return Chat(turns, tools, chat.switches, guard.hide(chat.begun))
