"""Reads a tokenizer's files into the form of `tokenizer.json`, and what each token spells."""

import codecs
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tokenizers

from pipit_model.checkpoint.config import Config, read_bytes
from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.checkpoint.source import has_tokenizer
from pipit_model.text.tokenizer.settings import AddedToken, TokenizerSettings, read_token_ids

Definition = dict[str, Any]

_END_OF_TEXT = "<|endoftext|>"
_QWEN_PIECES = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")

# Byte-level BPE writes a printable byte as itself, and the others as characters from U+0100 on.
_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_STAND_INS = enumerate(sorted(set(range(256)) - _PRINTABLE), start=0x100)
_BYTE_OF_LETTER = {byte: byte for byte in _PRINTABLE} | dict(_STAND_INS)


def read_definition(folder: Path, settings: TokenizerSettings) -> Definition:
    if not has_tokenizer(folder):
        raise CheckpointError(
            f"{folder} has neither tokenizer.json nor vocab.json and merges.txt. Name the model "
            "whose tokenizer it uses, as in `--tokenizer openai-community/gpt2`"
        )
    path = folder / "tokenizer.json"
    definition = dict(Config.read(path).values) if path.exists() else _from_old_files(settings)
    try:
        add_tokens(definition, settings)
        _set_prefix_space(definition, settings)
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise CheckpointError(f"{path} is not usable: {cause}") from None
    if not path.exists():
        _set_bos_and_eos(definition, settings)
    return definition


def spell_tokens(definition: Definition) -> list[bytes]:
    """The bytes of each id. An id that the tokenizer skips has none."""
    spell = _speller(definition)
    spellings = {token: spell(piece) for piece, token in vocabulary(definition).items()}
    normalize = _normalizer(definition)
    for added in definition["added_tokens"]:
        text = normalize(added["content"]) if added.get("normalized") else added["content"]
        spelling = spell(text)
        # The library takes the é of an added `café` for one byte, and so garbles the word.
        is_garbled = spell is _spell_byte_level and not _is_text(spelling)
        spellings[added["id"]] = text.encode() if is_garbled else spelling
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


def vocabulary(definition: Definition) -> dict[str, int]:
    vocab: dict[str, int] | list[tuple[str, float]] = definition["model"]["vocab"]
    if isinstance(vocab, list):  # a unigram model's pairs of piece and score
        return {piece: token for token, (piece, _) in enumerate(vocab)}
    return vocab


def _normalizer(definition: Definition) -> Callable[[str], str]:
    if not definition.get("normalizer"):
        return str
    bare = {"normalizer": definition["normalizer"], "model": {"vocab": {}, "merges": []}}
    normalizer = tokenizers.Tokenizer.from_str(json.dumps(bare)).normalizer
    return lambda text: str(normalizer.normalize_str(text))


def _is_text(spelling: bytes) -> bool:
    return spelling.decode(errors="ignore").encode() == spelling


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
        return codecs.charmap_encode(piece, "strict", _BYTE_OF_LETTER)[0]
    except UnicodeEncodeError:  # an added token, which is plain text
        return piece.encode()


def _from_old_files(settings: TokenizerSettings) -> Definition:
    """Builds it from vocab.json and merges.txt. The tokenizer's class says how text is split."""
    folder = settings.config.path.parent
    if settings.class_name not in (None, "GPT2Tokenizer", "CodeGenTokenizer", "Qwen2Tokenizer"):
        raise settings.config.error(
            "tokenizer_class", "GPT2Tokenizer or Qwen2Tokenizer, unless there is a tokenizer.json"
        )
    vocab, merges_file = read_token_ids(folder / "vocab.json"), read_bytes(folder / "merges.txt")
    whole = {_END_OF_TEXT, *(token["content"] for token in _listed_tokens(settings))}
    try:
        lines = merges_file.decode("utf-8-sig").splitlines()
        pairs = (line.split() for line in lines if line.strip() and not line.startswith("#version"))
        merges = [(left, right) for left, right in pairs]
        if not merges and any(len(piece) > 1 for piece in vocab.keys() - whole):
            raise ValueError("there are no merges")
        built = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges))
    except Exception as error:  # the library raises nothing narrower
        raise CheckpointError(f"{folder}: vocab.json or merges.txt is damaged: {error}") from None
    splitters, is_qwen = tokenizers.pre_tokenizers, settings.class_name == "Qwen2Tokenizer"
    prefix_space = settings.config.flag("add_prefix_space", False)
    built.pre_tokenizer = splitters.ByteLevel(add_prefix_space=prefix_space, use_regex=not is_qwen)
    if is_qwen:
        built.normalizer = tokenizers.normalizers.NFC()
        pieces = splitters.Split(tokenizers.Regex(_QWEN_PIECES), "isolated")
        built.pre_tokenizer = splitters.Sequence([pieces, built.pre_tokenizer])
    built.decoder = tokenizers.decoders.ByteLevel()
    built.add_special_tokens([_END_OF_TEXT] if _END_OF_TEXT in vocab else [])
    definition: Definition = json.loads(built.to_str())
    return definition


def _listed_tokens(settings: TokenizerSettings) -> list[AddedToken]:
    return settings.numbered_tokens() + settings.special_tokens()


def add_tokens(definition: Definition, settings: TokenizerSettings) -> None:
    """A token that the vocabulary lacks takes the next id, whatever id the settings give it."""
    vocab = vocabulary(definition)
    added = {token["content"]: token for token in definition.get("added_tokens") or []}
    next_id = max([len(vocab), *(token["id"] + 1 for token in added.values())])
    is_described = "added_tokens_decoder" in settings.config.values
    named = set(settings.named_tokens().values())
    for token in _listed_tokens(settings):
        text = token["content"]
        number = added[text]["id"] if text in added else vocab.get(text, next_id)
        if text not in added and token.get("id", number) != number:
            file = "tokenizer_config.json" if is_described else "added_tokens.json"
            raise CheckpointError(
                f"{settings.config.path.with_name(file)} gives the added token {text!r:.40} the id "
                f"{token['id']}, but the vocabulary implies {number}"
            )
        if text not in added or (is_described and "id" in token):
            added[text] = token | {"id": number}
        added[text]["special"] |= text in named
        next_id = max(next_id, number + 1)
    definition["added_tokens"] = list(added.values())


def _set_prefix_space(definition: Definition, settings: TokenizerSettings) -> None:
    """In three of transformers' classes, `add_prefix_space` overrules tokenizer.json."""
    if settings.config.get("add_prefix_space") is None:
        return
    wanted = settings.config.flag("add_prefix_space", False)
    splitter = definition.get("pre_tokenizer") or {}
    byte_level = [
        s for s in splitter.get("pretokenizers", [splitter]) if s.get("type") == "ByteLevel"
    ]
    if settings.class_name in ("GPT2Tokenizer", "Qwen2Tokenizer"):
        for step in byte_level:
            step["add_prefix_space"] = wanted
    elif (
        settings.class_name == "LlamaTokenizer"
        and not byte_level
        and wanted != adds_leading_space(definition)
    ):
        where = "always" if settings.config.flag("legacy", False) else "first"
        space = {"type": "Metaspace", "replacement": "\u2581", "split": False}
        space["prepend_scheme"] = where if wanted else "never"
        steps = [{"type": "ByteFallback"}, {"type": "Fuse"}, space]
        decoder = {"type": "Sequence", "decoders": steps}
        definition |= {"normalizer": None, "pre_tokenizer": space, "decoder": decoder}


def _set_bos_and_eos(definition: Definition, settings: TokenizerSettings) -> None:
    """Applies `add_bos_token` and `add_eos_token`, which count only without a tokenizer.json."""
    ids = {token["content"]: token["id"] for token in definition["added_tokens"]}
    named = settings.default_tokens() | settings.named_tokens()
    ends = {
        name: ids[named[name]]
        for name in ("bos_token", "eos_token")
        if settings.config.flag(f"add_{name}", False) and named.get(name) in ids
    }
    if ends:
        order = [part for part in ("bos_token", "$A", "eos_token") if part in {*ends, "$A"}]
        template = tokenizers.processors.TemplateProcessing(order, None, list(ends.items()))
        definition["post_processor"] = json.loads(template.__getstate__())
