"""What transformers keeps beside a tokenizer's vocabulary, read as transformers reads it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipit_model.checkpoint.config import Config
from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.checkpoint.source import CONFIG_FILE

AddedToken = dict[str, Any]  # as in tokenizer.json, but its id may be missing

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")
_CLASSES = {"gpt2": "GPT2Tokenizer", "qwen2": "Qwen2Tokenizer", "qwen3": "Qwen2Tokenizer"}
_DEFAULT_TOKENS = {
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "Qwen2Tokenizer": dict.fromkeys(("eos_token", "pad_token", "unk_token"), "<|endoftext|>"),
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
}


@dataclass(frozen=True)
class TokenizerSettings:
    config: Config
    class_name: str | None  # transformers' class, which brings rules of its own

    @classmethod
    def read(cls, folder: Path) -> "TokenizerSettings":
        config = Config.read(folder / "tokenizer_config.json", optional=True)
        if "added_tokens_decoder" not in config.values:  # which replaced the two older files
            older = Config.read(folder / "special_tokens_map.json", optional=True)
            config = Config(config.path, {**config.values, **older.values})
        config.refuse("split_special_tokens")
        model = Config.read(folder / CONFIG_FILE, optional=True)
        family = str(model.get("model_type"))
        name = config.get("tokenizer_class", model.get("tokenizer_class"))
        if name is None or family == "qwen2":  # many of its fine-tunes name a wrong class
            return cls(config, _CLASSES.get(family))
        return cls(config, str(name).removesuffix("Fast"))

    def named_tokens(self) -> dict[str, str]:
        """The text of `bos_token` and its like."""
        return {name: token["content"] for name, token in self._named().items()}

    def default_tokens(self) -> dict[str, str]:
        """The names that the class fills in where the files are silent."""
        defaults = _DEFAULT_TOKENS.get(self.class_name or "", {})
        return {name: text for name, text in defaults.items() if name not in self.config.values}

    def numbered_tokens(self) -> list[AddedToken]:
        """The added tokens whose ids the files give, sorted by id."""
        if "added_tokens_decoder" in self.config.values:
            described = self.config.section("added_tokens_decoder").values
            if not all(key.isdecimal() and len(key) < 10 for key in described):
                raise self.config.error("added_tokens_decoder", "keyed by token ids")
            numbered = [
                self._token("added_tokens_decoder", token, special=False) | {"id": int(key)}
                for key, token in described.items()
            ]
        else:
            ids = read_token_ids(self.config.path.with_name("added_tokens.json"), optional=True)
            special = {token["content"] for token in self.special_tokens()}
            numbered = [_added(text, text in special) | {"id": ids[text]} for text in ids]
        return sorted(numbered, key=lambda token: token["id"])

    def special_tokens(self) -> list[AddedToken]:
        """The tokens that are named or listed as special, in the order in which they get ids."""
        tokens = list(self._named().values())
        for key in _TOKEN_LISTS:
            if isinstance(listed := self.config.get(key), list):
                tokens += [self._token(key, token, special=True) for token in listed]
        return tokens

    def _named(self) -> dict[str, AddedToken]:
        standard = (f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
        others = (key for key in self.config.values if key.endswith("_token"))
        named = {key: self.config.get(key) for key in (*standard, *others)}
        if isinstance(extra := self.config.get("extra_special_tokens"), dict):
            named |= extra
        return {
            name: self._token(name, token, special=True)
            for name, token in named.items()
            if token and isinstance(token, str | dict)
        }

    def _token(self, key: str, value: Any, *, special: bool) -> AddedToken:
        given = value if isinstance(value, dict) else {"content": value}
        flags = {flag: given[flag] for flag in _FLAGS if given.get(flag) is not None}
        text = given.get("content")
        if not isinstance(text, str) or not all(isinstance(f, bool) for f in flags.values()):
            raise self.config.error(key, "tokens, each a text or an object with its `content`")
        special = special or flags.get("special", False)
        return _added(text, special) | flags | {"special": special}


def read_token_ids(path: Path, *, optional: bool = False) -> dict[str, int]:
    """A file that maps each token's text to its id."""
    ids = dict(Config.read(path, optional=optional).values)
    for text, number in ids.items():
        if type(number) is not int or not 0 <= number < 2**31:
            raise CheckpointError(
                f"{path}: the id of {text!r:.40} is {number!r:.40}; it must be an integer from 0"
            )
    return ids


def _added(text: str, special: bool) -> AddedToken:
    flags = dict.fromkeys(_FLAGS, False) | {"normalized": not special, "special": special}
    return {"content": text, **flags}
