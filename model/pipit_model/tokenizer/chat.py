"""Turns a conversation into token ids through the model's own Jinja template."""

import json
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn, Protocol

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pipit_model.checkpoint.config import Config, read_bytes
from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.tokenizer.encoders import any_of
from pipit_model.tokenizer.settings import TokenizerSettings
from pipit_model.tokenizer.tokenizer import TextError, Tokenizer


class Message(Protocol):
    @property
    def role(self) -> str: ...
    @property
    def content(self) -> str: ...


class ChatTemplate:
    def __init__(self, source: str, origin: Path, tokenizer: Tokenizer) -> None:
        try:
            self._template = _environment().from_string(source)
        except (jinja2.TemplateError, RecursionError) as error:
            raise CheckpointError(f"the chat template in {origin} is not valid: {error}") from None
        self._tokenizer = tokenizer
        self._special = any_of(tokenizer.special)
        defaults = TokenizerSettings.read(tokenizer.folder).default_tokens()
        self._named = {name: text for name, text in defaults.items() if text in tokenizer.special}
        self._named |= tokenizer.named_tokens

    @classmethod
    def find(cls, tokenizer: Tokenizer, file: Path | None = None) -> "ChatTemplate | None":
        """From `file`, or else from the tokenizer's folder, if that has one."""
        path = file or tokenizer.folder / "chat_template.jinja"
        source: Any
        if file or path.exists():
            try:
                source = read_bytes(path).decode("utf-8-sig")
            except UnicodeDecodeError as error:
                raise CheckpointError(f"{path} is not UTF-8: {error}") from None
        else:
            path = tokenizer.folder / "tokenizer_config.json"
            source = Config.read(path, optional=True).get("chat_template")
        if isinstance(source, list):
            named = (t for t in source if isinstance(t, dict) and t.get("name") == "default")
            source = next(named, {}).get("template")
        return cls(source, path, tokenizer) if isinstance(source, str) and source.strip() else None

    def encode_in_parts(
        self, messages: Sequence[Message], switches: Mapping[str, bool]
    ) -> Iterator[list[int]]:
        """The prompt for the assistant's next turn. Only the template can write special tokens."""
        # Special-token text in a message hides behind a mark until the real ones are found.
        mark = f"\ue000{secrets.token_hex(8)}"

        def hide(text: str) -> str:
            return self._special.sub(lambda found: f"{mark}{found[0].encode().hex()}\ue001", text)

        def restore(text: str) -> str:
            hidden = f"{mark}([0-9a-f]+)\ue001"
            return re.sub(hidden, lambda found: bytes.fromhex(found[1]).decode(), text)

        safe = [{"role": hide(own.role), "content": hide(own.content)} for own in messages]
        text = self._render(safe, switches)
        # The template writes BOS if the model wants one.
        if mark not in text:
            yield from self._tokenizer.encode_in_parts(text, True, add_special=False)
            return
        for index, part in enumerate(self._special.split(text)):
            is_special = index % 2 == 1
            yield from self._tokenizer.encode_in_parts(restore(part), is_special, add_special=False)

    def _render(self, messages: list[dict[str, str]], switches: Mapping[str, bool]) -> str:
        variables = {"add_generation_prompt": True, "tools": None, "documents": None, **switches}
        try:
            return self._template.render(variables | self._named, messages=messages)
        except Exception as error:  # a template is a program, and can raise anything
            raise TextError(f"the chat template refused these messages: {error}") from None


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _environment() -> jinja2.Environment:
    """A sandbox with the settings and helpers that templates written for transformers expect."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def to_json(value: Any, **options: Any) -> str:
        return json.dumps(value, **{"ensure_ascii": False, **options})

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = to_json
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment
