"""The chat template through which a reranker that is a decoder reads a query and a document."""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pipit_model.checkpoint.source import CHAT_TEMPLATE_FILES
from pipit_model.text.chat import ChatTemplate, Guard
from pipit_model.text.tokenizer import TextError, Tokenizer
from pipit_model.text.tokenizer.settings import TokenizerSettings

_PROBE = ("8051723", "6940286")  # digits, which a template's filters leave as they are


@dataclass(frozen=True)
class PairTemplate:
    """Has sentence-transformers' roles: `system` for the prompt, then `query` and `document`."""

    template: ChatTemplate
    takes_parts: bool  # a message's content is a list of typed parts, and not a string

    @classmethod
    def find(cls, settings: TokenizerSettings) -> "PairTemplate | None":
        """None unless the tokenizer has a template that shows both texts, and keeps them apart."""
        folder = settings.config.path.parent
        has_file = (folder / CHAT_TEMPLATE_FILES["default"]).exists()
        if not (has_file or settings.config.get("chat_template")):
            return None
        if not (template := ChatTemplate.find(Tokenizer.shared(folder))):
            return None
        for found in (cls(template, takes_parts=False), cls(template, takes_parts=True)):
            with contextlib.suppress(TextError):
                text = found._render("", _PROBE)
                if all(probe in text for probe in _PROBE):
                    return None if "".join(_PROBE) in text else found
        return None

    def encode(self, prompt: str, pair: Sequence[str]) -> list[int]:
        """Special tokens in the pair stay text, so that a document cannot end its own turn."""
        tokenizer = self.template.tokenizer
        guard = Guard(tokenizer, tokenizer.special_pattern)
        text = self._render(prompt, [guard.hide(text) for text in pair])
        return list(itertools.chain.from_iterable(guard.encode_in_parts(text)))

    def _render(self, prompt: str, pair: Sequence[str]) -> str:
        def message(role: str, text: str) -> dict[str, Any]:
            content = [{"type": "text", "text": text}] if self.takes_parts else text
            return {"role": role, "content": content}

        system = [message("system", prompt)] if prompt else []
        messages = [*system, message("query", pair[0]), message("document", pair[1])]
        return self.template.render(messages, {"add_generation_prompt": False})
