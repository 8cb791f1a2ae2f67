"""Turns a conversation into token ids through the model's own Jinja template."""

import json
import re
import secrets
from collections.abc import Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Name, Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pipit_model.checkpoint.config import Config, read_bytes
from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.checkpoint.source import CHAT_TEMPLATE_FILES
from pipit_model.text.tokenizer.tokenizer import TextError, Tokenizer


class ChatTemplate:
    def __init__(self, sources: Mapping[str, str], origin: Path, tokenizer: Tokenizer) -> None:
        """`sources` has `default`, and perhaps `tool_use`."""
        environment = _environment()
        try:
            trees = {name: environment.parse(source) for name, source in sources.items()}
            names = (name for tree in trees.values() for name in tree.find_all(Name))
            self.variables = frozenset(name.name for name in names if name.ctx == "load")
            self._templates = {name: environment.from_string(tree) for name, tree in trees.items()}
        except (jinja2.TemplateError, RecursionError) as error:
            raise CheckpointError(f"the chat template in {origin} is not valid: {error}") from None
        for template in self._templates.values():
            template.globals = dict(template.globals)  # each render copies them, a ChainMap slowly
        self.tokenizer, self.source = tokenizer, "".join(sources.values())

    @classmethod
    def find(
        cls, tokenizer: Tokenizer, file: Path | None = None, folder: Path | None = None
    ) -> "ChatTemplate | None":
        """The template in `file`, or else in `folder`, which defaults to the tokenizer's."""
        sources, path = cls.read_sources(folder or tokenizer.folder, file)
        return cls(sources, path, tokenizer) if "default" in sources else None

    @staticmethod
    def read_sources(folder: Path, file: Path | None) -> tuple[dict[str, str], Path]:
        """The templates' texts by their names, and the file that has the default one."""
        path = file or folder / CHAT_TEMPLATE_FILES["default"]
        sources: Any
        if file or path.exists():
            sources = {"default": _read(path)}
        else:
            path = folder / "tokenizer_config.json"
            given = Config.read(path, optional=True).get("chat_template")
            listed = given if isinstance(given, list) else [{"name": "default", "template": given}]
            sources = {str(t.get("name")): t.get("template") for t in listed if isinstance(t, dict)}
        if not file and (for_tools := folder / CHAT_TEMPLATE_FILES["tool_use"]).exists():
            sources["tool_use"] = _read(for_tools)
        texts = ((name, sources.get(name)) for name in CHAT_TEMPLATE_FILES)
        usable = {name: text for name, text in texts if isinstance(text, str) and text.strip()}
        return usable, path

    def render(self, messages: list[dict[str, Any]], variables: Mapping[str, Any]) -> str:
        """The prompt for the assistant's next turn. It has BOS if the model wants one."""
        uses_tools = variables.get("tools") and "tool_use" in self._templates
        template = self._templates["tool_use" if uses_tools else "default"]
        given = {"add_generation_prompt": True, "tools": None, "documents": None, **variables}
        try:
            return template.render(given | self.tokenizer.template_tokens, messages=messages)
        except Exception as error:  # a template is a program, and can raise anything
            raise TextError(f"the chat template refused these messages: {error}") from None


class Guard:
    """Lets only the template write special tokens.

    Any in a caller's text are replaced by a mark for the rendering, and then encoded as plain text.
    """

    def __init__(self, tokenizer: Tokenizer, tags: re.Pattern[str]) -> None:
        self._tokenizer, self._tags, self._mark = tokenizer, tags, f"x{secrets.token_hex(8)}"

    def hide(self, text: str, *, tags: bool = False) -> str:
        """With `tags`, the added tokens that look like markup stay text too."""
        pattern = self._tags if tags else self._tokenizer.special_pattern
        return pattern.sub(lambda found: f"{self._mark}{found[0].encode().hex()}x", text)

    def hide_all(self, value: Any) -> Any:
        """Hides special tokens and tags in every string of a JSON value."""
        if isinstance(value, dict):
            return {self.hide_all(key): self.hide_all(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.hide_all, value))
        return self.hide(value, tags=True) if isinstance(value, str) else value

    def encode_in_parts(self, text: str) -> Iterator[list[int]]:
        tokenizer = self._tokenizer
        if self._mark not in text:
            yield from tokenizer.encode_in_parts(text, True, add_special=False)
            return
        for index, part in enumerate(tokenizer.special_pattern.split(text)):
            for piece in self._restore(part):
                yield from tokenizer.encode_in_parts(piece, index % 2 == 1, add_special=False)

    def _restore(self, text: str) -> Iterator[str]:
        """Undoes `hide`. The text is cut inside each tag, or the tokenizer would find it again."""
        piece: list[str] = []
        for index, part in enumerate(re.split(f"{self._mark}([0-9a-f]+)x", text)):
            plain = bytes.fromhex(part).decode() if index % 2 else part
            if index % 2 and plain not in self._tokenizer.special:
                yield "".join([*piece, plain[0]])
                piece, plain = [], plain[1:]
            piece.append(plain)
        yield "".join(piece)


def _read(path: Path) -> str:
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{path} is not UTF-8: {error}") from None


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
