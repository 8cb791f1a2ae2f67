"""Makes one switch turn reasoning on and off, whatever a template calls it or does with it."""

import os
from contextlib import suppress

from pipit_model.text.chat import ChatTemplate
from pipit_model.text.tokenizer import TextError
from pipit_model.text.tools.syntax import Thinking
from pipit_model.text.tools.turns import Chat, Fields, Turn

SWITCHES = ("enable_thinking", "thinking")

_MARKERS = (
    Thinking("<think>", "</think>"),
    Thinking("[THINK]", "[/THINK]"),
    Thinking("<|channel>thought", "<channel|>"),
)
_ANSWER_MARKERS = "<response>", "</response>"
_QUESTION = {"role": "user", "content": "Hi"}
_NO_SYSTEM = {"role": "system", "content": ""}


class ReasoningSwitch:
    def __init__(self, template: ChatTemplate) -> None:
        self._template, source = template, template.source
        known = source + "".join(template.tokenizer.added)
        self.markers = next((pair for pair in _MARKERS if pair.closing in known), None)
        if self.markers and "".join(_ANSWER_MARKERS) in source:
            self.markers = Thinking(*self.markers[:2], *_ANSWER_MARKERS)
        self._name = next((name for name in SWITCHES if name in template.variables), None)
        # Granite 4's tokenizer has the markers, though the model never reasons.
        self.can_think = bool(self._name or (self.markers and self.markers.closing in source))
        # Granite 3 asks for reasoning in its stock system prompt, which any other one replaces.
        self._request = ""
        with suppress(TextError):
            if self._name and not self._effect([_NO_SYSTEM, _QUESTION], self._name):
                self._request = self._effect([_QUESTION], self._name)

    def apply(self, chat: Chat) -> Chat:
        """The chat with its reasoning switch under the name that this template reads."""
        if (is_on := _setting(chat)) is None or self._name is None:
            return chat
        chat = chat._replace(switches={self._name: is_on, **chat.switches})
        first, *others = chat.turns
        # Asked to reason beside tools, Granite 3 invents their results in place of calling them.
        if is_on and first.role == "system" and not chat.tools:
            return chat._replace(turns=[Turn("system", first.content + self._request), *others])
        return chat

    def ending(self, chat: Chat, prompt: str) -> str:
        """The text that closes an unwanted reasoning block, which some templates always open."""
        if _setting(chat) is False and self.markers and prompt.rstrip().endswith(self.markers[0]):
            return f"\n{self.markers.closing}\n\n"
        return ""

    def _effect(self, messages: list[Fields], switch: str) -> str:
        return _inserted(*(self._template.render(messages, {switch: on}) for on in (False, True)))


def _setting(chat: Chat) -> bool | None:
    return next((chat.switches[name] for name in SWITCHES if name in chat.switches), None)


def _inserted(before: str, after: str) -> str:
    """What the second text has between the start and the end that it shares with the first."""
    start = len(os.path.commonprefix([before, after]))  # noqa: RUF071
    end = len(os.path.commonprefix([before[start:][::-1], after[start:][::-1]]))  # noqa: RUF071
    return after[start : len(after) - end]
