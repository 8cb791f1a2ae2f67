"""One model's tokenizer."""

import codecs
import contextlib
import pickle
import re
from collections.abc import Hashable, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import ClassVar
from weakref import WeakValueDictionary

from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.checkpoint.tensors import fingerprint
from pipit_model.text.tokenizer import definition as files
from pipit_model.text.tokenizer.backends import (
    UNKNOWN,
    LibraryEncoder,
    Located,
    TiktokenEncoder,
    any_of,
)
from pipit_model.text.tokenizer.long_texts import WINDOW_CHARACTERS, in_windows
from pipit_model.text.tokenizer.settings import TokenizerSettings


class TextError(ValueError):
    """This text cannot be turned into tokens."""


TOKENIZER_FILES = (
    *("tokenizer.json", "vocab.json", "merges.txt"),
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
)


class Tokenizer:
    encoder: TiktokenEncoder | LibraryEncoder
    _in_use: ClassVar = WeakValueDictionary[Hashable, "Tokenizer"]()

    @classmethod
    def shared(cls, folder: Path) -> "Tokenizer":
        """Folders with the same files share one tokenizer, since it can outweigh an adapter."""
        paths = [path for name in TOKENIZER_FILES if (path := folder / name).is_file()]
        names = tuple(path.name for path in paths)
        key = names, fingerprint(paths), TokenizerSettings.read(folder).class_name
        return cls._in_use.get(key) or cls._in_use.setdefault(key, cls(folder))

    def __init__(self, folder: Path) -> None:
        self.folder, settings = folder, TokenizerSettings.read(folder)
        self.named_tokens = settings.named_tokens()
        definition = files.read_definition(folder, settings)
        try:
            self.spellings = files.spell_tokens(definition)  # the bytes of each id
            added = definition["added_tokens"]
            self.special = {token["content"]: token["id"] for token in added if token["special"]}
            self.added = tuple(token["content"] for token in added)
            self._appended = set(self.added) - files.vocabulary(definition).keys()
            self.adds_leading_space = files.adds_leading_space(definition)
            if TiktokenEncoder.is_exact_for(definition):
                self.encoder = TiktokenEncoder(definition, self.spellings)
            else:
                source = LibraryEncoder.source_of(definition)
                del definition  # or the vocabulary is in memory twice
                self.encoder = LibraryEncoder(source)
        except Exception as error:  # the library raises nothing narrower
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise CheckpointError(f"{folder / 'tokenizer.json'} is not usable: {cause}") from None
        self.special_ids = frozenset(self.special.values())
        defaults = {name: t for name, t in settings.default_tokens().items() if t in self.special}
        self.template_tokens = defaults | self.named_tokens  # a chat template's variables

    @cached_property
    def pickled(self) -> bytes:
        return pickle.dumps(self)

    @cached_property
    def special_pattern(self) -> re.Pattern[str]:
        return any_of(self.special)

    def tag_pattern(self, markup: str) -> re.Pattern[str]:
        """Matches special tokens, and added ones like `<tool_call>` that are not marked special.

        Those of the vocabulary proper, like Gemma's `<table>`, count only if `markup` has them.
        """
        tags = (text for text in self.added if re.fullmatch(r"<.+>|\[.+\]", text))
        return any_of([*self.special, *(t for t in tags if t in self._appended or t in markup)])

    def __len__(self) -> int:
        return len(self.spellings)

    def encode(
        self, text: str, *, parse_special: bool = True, add_special_tokens: bool = True
    ) -> list[int]:
        parts = self.encode_in_parts(text, parse_special, add_special_tokens)
        return [token for part in parts for token in part]

    def encode_in_parts(
        self, text: str, parse_special: bool, add_special: bool
    ) -> Iterator[list[int]]:
        """The ids of `encode`, for a caller that may want to stop early."""
        if len(text) > WINDOW_CHARACTERS:
            for part in self.locate_in_parts(text, parse_special, add_special):
                yield [token for token, _, _ in part]
            return
        try:
            ids = self.encoder.encode(text, parse_special, add_special)
        except BaseException:  # a `with` around the call would cost more than a short text
            with self._explaining_failure(text, parse_special):
                raise
        yield ids

    def locate_in_parts(
        self, text: str, parse_special: bool, add_special: bool
    ) -> Iterator[list[Located]]:
        with self._explaining_failure(text, parse_special):
            yield from in_windows(
                text, lambda window: self.encoder.locate(window, parse_special, add_special)
            )

    @contextlib.contextmanager
    def _explaining_failure(self, text: str, parse_special: bool) -> Iterator[None]:
        with explaining_failure():
            try:
                yield
                return
            except Exception:  # the library raises nothing narrower
                if not (unknown := self._find_unknown(text, parse_special)):
                    raise
        _, start, end = unknown
        raise TextError(
            f"the model has no token for {text[start:end]!r:.40}, at character {start + 1:,}"
        )

    def _find_unknown(self, text: str, parse_special: bool) -> Located | None:
        if not isinstance(self.encoder, LibraryEncoder):
            return None
        if not (marking := self.encoder.marking_unknown):
            return None
        parts = in_windows(text, lambda window: marking.locate(window, parse_special, False))
        return next((found for part in parts for found in part if found[0] == UNKNOWN), None)

    def decode(self, ids: Iterable[int]) -> str:
        """Special tokens are spelled out, and broken UTF-8 becomes U+FFFD."""
        text = b"".join([self.spellings[token] for token in ids]).decode(errors="replace")
        return text.removeprefix(" ") if self.adds_leading_space else text

    def piece(self, token: int) -> str:
        """One token's text, with any leading space."""
        return self.spellings[token].decode(errors="replace")

    def incremental(self) -> "IncrementalDecoder":
        return IncrementalDecoder(self)


class IncrementalDecoder:
    """Decodes a continuation token by token, holding back the bytes of an unfinished character."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._spellings = tokenizer.spellings
        self._held = b""

    def push(self, token: int) -> str:
        data = self._held + self._spellings[token]
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._held = data[used:]
        return text

    def flush(self) -> str:
        held, self._held = self._held, b""
        return held.decode(errors="replace")


@contextlib.contextmanager
def explaining_failure() -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        # A panic in Rust arrives as a BaseException of a class that cannot be imported.
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise TextError(
            f"the tokenizer gave up, as it does on a very long run of whitespace ({error})"
        ) from None
