"""Typed access to a checkpoint's JSON files, with errors that name the file and the key."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pipit_model.checkpoint.errors import CheckpointError

T = TypeVar("T")

_LFS_POINTER = b"version https://git-lfs"
_MOST_LAYERS = 4096


def read_bytes(path: Path, count: int = -1) -> bytes:
    """Read a checkpoint file, or its first `count` bytes."""
    try:
        with path.open("rb") as file:
            data = file.read(count)
    except FileNotFoundError:
        raise CheckpointError(f"{path} is missing") from None
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}") from None
    if data.startswith(_LFS_POINTER):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the file: run `git lfs pull`")
    return data


@dataclass(frozen=True)
class Config:
    """One JSON object. A null value counts as absent, as it does in transformers."""

    path: Path
    values: Mapping[str, Any]

    @classmethod
    def read(cls, path: Path, *, optional: bool = False) -> "Config":
        if optional and not path.exists():
            return cls(path, {})
        try:
            values = json.loads(read_bytes(path))
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(values, dict):
            raise CheckpointError(f"{path} must hold a JSON object, not {values!r:.40}")
        return cls(path, values)

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def with_defaults(self, **defaults: Any) -> "Config":
        """For the keys that the file lacks. One that it sets to null stays so."""
        return Config(self.path, {**defaults, **self.values})

    @property
    def architecture(self) -> str:
        """The class that transformers saved, such as BertModel; empty if it is not named."""
        names = self.get("architectures") or [""]
        return str(names[0] if isinstance(names, list) else names)

    def error(self, key: str, expected: str) -> CheckpointError:
        found = f"is {self.values[key]!r:.80}" if key in self.values else "is missing"
        return CheckpointError(f"{self.path}: `{key}` {found}; it must be {expected}")

    def size(self, key: str, default: int | None = None) -> int:
        value = self.get(key, default)
        if type(value) is not int or not 0 < value < 2**31:
            raise self.error(key, "a positive integer")
        return value

    def layer_count(self, default: int | None = None) -> int:
        """Bounded, since families build a list by layer before they ask for any weights."""
        if (count := self.size("num_hidden_layers", default)) > _MOST_LAYERS:
            raise self.error("num_hidden_layers", f"at most {_MOST_LAYERS:,}")
        return count

    def optional_size(self, key: str) -> int | None:
        return None if self.get(key) is None else self.size(key)

    def divisor(self, key: str, whole: int, whole_name: str, default: int | None = None) -> int:
        if whole % (value := self.size(key, default)):
            raise self.error(key, f"a divisor of {whole_name}, {whole}")
        return value

    def height_and_width(self, key: str, default: int) -> tuple[int, int]:
        """Given as one number, as a list of the two, or as an object that names them."""
        value = self.get(key, default)
        value = [value.get("height"), value.get("width")] if isinstance(value, dict) else value
        sizes = value if isinstance(value, list) and len(value) == 2 else [value, value]
        height, width = (Config(self.path, {key: size}).size(key) for size in sizes)
        return height, width

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 2.0**-126 <= value < 2.0**127:
            raise self.error(key, "a positive number that float32 can hold")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            raise self.error(key, "true or false")
        return value

    def choice(self, key: str, choices: Mapping[str, T], default: str | None = None) -> T:
        value = self.get(key, default)
        if not isinstance(value, str) or value not in choices:
            raise self.error(key, f"one that Pipit implements: {', '.join(choices)}")
        return choices[value]

    def one_of(self, key: str, names: Iterable[T], default: str | None = None) -> T:
        return self.choice(key, {str(name): name for name in names}, default)

    def token_ids(self, key: str) -> list[int]:
        """A key that holds one id, a list of them, or nothing."""
        value = self.get(key, [])
        ids = value if isinstance(value, list) else [value]
        if any(type(token) is not int for token in ids):
            raise self.error(key, "a token id or a list of them")
        return ids

    def section(self, key: str) -> "Config":
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise self.error(key, "an object")
        return Config(self.path, value)

    def refuse(self, *keys: str) -> None:
        """Stop at a setting that would change the output and that Pipit does not implement."""
        for key in keys:
            if self.get(key):
                raise self.error(key, "off, since Pipit does not implement it")
