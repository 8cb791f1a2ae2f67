"""Reads a tokenizer's files into the form of `tokenizer.json`, and what each token spells."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tokenizers

from pipit_model.checkpoint.config import Config
from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.checkpoint.source import has_tokenizer

Definition = dict[str, Any]

_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")

# Byte-level BPE writes a printable byte as itself, and the others as characters from U+0100 on.
_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_FROM_STAND_INS = dict(enumerate(sorted(set(range(256)) - _PRINTABLE), start=0x100))


def read_definition(folder: Path) -> Definition:
    if not has_tokenizer(folder):
        raise CheckpointError(
            f"{folder} has neither tokenizer.json nor vocab.json and merges.txt. Name the model "
            "whose tokenizer it uses, as in `--tokenizer openai-community/gpt2`"
        )
    if (folder / "tokenizer.json").exists():
        return dict(Config.read(folder / "tokenizer.json").values)
    return _from_vocab_and_merges(folder)


def read_named_tokens(folder: Path) -> dict[str, str]:
    """The text of `bos_token` and its like."""
    named = {}
    for file in ("special_tokens_map.json", "tokenizer_config.json"):
        config = Config.read(folder / file, optional=True)
        for name in _NAMED_TOKENS:
            if isinstance(text := _content(config.get(name)), str):
                named[name] = text
    return named


def spell_tokens(definition: Definition) -> list[bytes]:
    """The bytes of each id. An id that the tokenizer skips has none."""
    vocab = definition["model"]["vocab"]
    if isinstance(vocab, list):  # a unigram model's pairs of piece and score
        vocab = {piece: token for token, (piece, _) in enumerate(vocab)}
    spell = _speller(definition)
    spellings = {token: spell(piece) for piece, token in vocab.items()}
    spellings |= {a["id"]: a["content"].encode() for a in definition.get("added_tokens") or []}
    if max(spellings) > 4 * len(spellings) + 65536:
        raise ValueError(f"{len(spellings)} tokens have ids up to {max(spellings)}")
    return [spellings.get(token, b"") for token in range(max(spellings) + 1)]


def adds_leading_space(definition: Definition) -> bool:
    """SentencePiece puts a space before the text, which decoding takes off again."""
    return any(
        (step["type"] == "Strip" and step["start"] > 0)
        or (step["type"] == "Metaspace" and step.get("prepend_scheme") != "never")
        for step in _decoder_steps(definition)
    )


def _decoder_steps(definition: Definition) -> list[Definition]:
    decoder = definition.get("decoder") or {"type": "none"}
    return list(decoder["decoders"]) if decoder["type"] == "Sequence" else [decoder]


def _speller(definition: Definition) -> Callable[[str], bytes]:
    kinds = {step["type"] for step in _decoder_steps(definition)}
    if kinds == {"ByteLevel"}:
        return _spell_byte_level
    if not kinds <= {"Metaspace", "Replace", "ByteFallback", "Fuse", "Strip"}:
        raise ValueError(f"Pipit does not implement its decoder, {' and '.join(sorted(kinds))}")

    def spell_sentence_piece(piece: str) -> bytes:
        byte = _BYTE_TOKEN.fullmatch(piece) if "ByteFallback" in kinds else None
        return bytes.fromhex(byte[1]) if byte else piece.replace("\u2581", " ").encode()

    return spell_sentence_piece


def _spell_byte_level(piece: str) -> bytes:
    try:
        return piece.translate(_FROM_STAND_INS).encode("latin-1")
    except UnicodeEncodeError:  # an added token, which is plain text
        return piece.encode()


def _from_vocab_and_merges(folder: Path) -> Definition:
    """The older layout of GPT-2's tokenizer."""
    settings = Config.read(folder / "tokenizer_config.json", optional=True)
    vocab = dict(Config.read(folder / "vocab.json").values)
    added = Config.read(folder / "added_tokens.json", optional=True).values
    described = settings.section("added_tokens_decoder").values
    special = {"<|endoftext|>", *read_named_tokens(folder).values()}
    try:
        special |= {token["content"] for token in described.values() if token.get("special")}
        special |= set(map(_content, settings.get("additional_special_tokens", [])))
        ids = {text: vocab[text] for text in special & vocab.keys()} | dict(added)
        ids |= {token["content"]: int(number) for number, token in described.items()}
        lines = (folder / "merges.txt").read_text("utf-8-sig").splitlines()
        pairs = (line.split() for line in lines if line.strip() and not line.startswith("#version"))
        merges = [(left, right) for left, right in pairs]
        if not merges and any(len(piece) > 1 for piece in vocab.keys() - ids.keys()):
            raise ValueError("there are no merges")
        built = tokenizers.Tokenizer(tokenizers.models.BPE(vocab | ids, merges))
    except Exception as error:  # the library raises nothing narrower
        raise CheckpointError(f"{folder}: vocab.json or merges.txt is damaged: {error}") from None
    prefix_space = settings.flag("add_prefix_space", False)
    built.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
    built.decoder = tokenizers.decoders.ByteLevel()
    built.add_tokens([tokenizers.AddedToken(text, special=text in special) for text in ids])
    definition: Definition = json.loads(built.to_str())
    return definition


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token
