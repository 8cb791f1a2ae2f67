"""Two ways from text to ids: tiktoken where it is exact, and the `tokenizers` library elsewhere.

Both release the GIL while they work.
"""

import itertools
import json
import os
import re
from collections.abc import Iterable
from functools import cached_property

import tiktoken
import tokenizers

from pipit_model.text.tokenizer.definition import Definition

Located = tuple[int, int, int]  # a token's id, and where it starts and ends, in characters
UNKNOWN = 2**31  # an id that no vocabulary has

# What a ByteLevel pre-tokenizer splits on.
_GPT2_PIECES = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of the texts, as one group. With no texts it never matches."""
    return re.compile(f"({_as_tree(sorted(set(texts))) or '(?!)'})")


def _as_tree(texts: list[str]) -> str:
    """Common beginnings are matched once, so that near misses do not try every text in turn."""
    common = os.path.commonprefix(texts)  # noqa: RUF071
    rests = [text[len(common) :] for text in texts if text != common]
    branches = [_as_tree(list(group)) for _, group in itertools.groupby(rests, lambda r: r[0])]
    choice = f"(?:{'|'.join(branches)}){'?' * (common in texts)}" if branches else ""
    return re.escape(common) + choice


class TiktokenEncoder:
    def __init__(self, definition: Definition, spellings: list[bytes]) -> None:
        added = definition["added_tokens"]
        self._added = {token["content"]: token["id"] for token in added}
        self._matched = spellings.copy()  # the bytes of the input that each id stands for
        for text, token in self._added.items():
            self._matched[token] = text.encode()
        self._split_all = any_of(self._added)
        self._split_plain = any_of(token["content"] for token in added if not token["special"])
        vocab = definition["model"]["vocab"]
        tokens = [token for piece, token in vocab.items() if len(piece) == 1]
        ranks = {spellings[token]: token for token in tokens + _merged_ids(definition)}
        self._bpe = tiktoken.Encoding(
            "pipit", pat_str=_GPT2_PIECES, mergeable_ranks=ranks, special_tokens={}
        )

    @staticmethod
    def is_exact_for(definition: Definition) -> bool:
        """tiktoken merges in the order of the ids, and knows nothing before or after the BPE."""
        model, splitter = definition["model"], definition.get("pre_tokenizer") or {}
        after = definition.get("post_processor") or {"type": "ByteLevel"}
        added = definition["added_tokens"]
        return (
            model.get("type", "BPE") == "BPE"
            and not any(map(model.get, ("dropout", "continuing_subword_prefix", "ignore_merges")))
            and not model.get("end_of_word_suffix")
            and not definition.get("normalizer")
            and splitter.get("type") == "ByteLevel"
            and splitter.get("use_regex", True)
            and not splitter.get("add_prefix_space")
            and (after["type"] == "ByteLevel" or len(after.get("single", ())) == 1)
            and not any(a.get(f) for a in added for f in ("lstrip", "rstrip", "single_word"))
            and model["vocab"].keys() >= set(tokenizers.pre_tokenizers.ByteLevel.alphabet())
            and all(a < b for a, b in itertools.pairwise(_merged_ids(definition)))
        )

    def encode(self, text: str, parse_special: bool, add_special: bool) -> list[int]:
        ids: list[int] = []
        parts = (self._split_all if parse_special else self._split_plain).split(text)
        for index, part in enumerate(parts):
            ids += [self._added[part]] if index % 2 else self._bpe.encode_ordinary(part)
        return ids

    def locate(self, text: str, parse_special: bool, add_special: bool) -> list[Located]:
        """A token that holds part of a character spans all of it."""
        ids = self.encode(text, parse_special, add_special)
        continues = {t: [byte & 0xC0 == 0x80 for byte in self._matched[t]] for t in set(ids)}
        steps = {token: (flags[0], flags.count(False)) for token, flags in continues.items()}
        located, end = [], 0
        for token in ids:
            back, forward = steps[token]
            located.append((token, end - back, end := end + forward))
        return located


def _merged_ids(definition: Definition) -> list[int]:
    vocab, merges = definition["model"]["vocab"], definition["model"]["merges"]
    return [vocab[m.replace(" ", "") if isinstance(m, str) else "".join(m)] for m in merges]


class LibraryEncoder:
    def __init__(self, source: bytes) -> None:
        self._source = source
        self._parsing = tokenizers.Tokenizer.from_buffer(source)

    @staticmethod
    def source_of(definition: Definition) -> bytes:
        # Training scripts leave these two switched on in the file.
        plain = definition | {"truncation": None, "padding": None}
        return json.dumps(plain, separators=(",", ":")).encode()

    def __reduce__(self) -> tuple[type["LibraryEncoder"], tuple[bytes]]:
        return LibraryEncoder, (self._source,)

    @cached_property
    def _plain(self) -> tokenizers.Tokenizer:
        """A copy that reads special tokens as text. Threads could not safely switch one object."""
        plain = tokenizers.Tokenizer.from_buffer(self._source)
        plain.encode_special_tokens = True
        return plain

    @cached_property
    def marking_unknown(self) -> "LibraryEncoder | None":
        """A copy that gives UNKNOWN where this one fails, for want of a token for unknown text."""
        definition = json.loads(self._source)
        name, vocab = definition["model"].get("unk_token"), definition["model"]["vocab"]
        if name is None or name in vocab:
            return None
        vocab[name] = UNKNOWN
        return LibraryEncoder(self.source_of(definition))

    def encode(self, text: str, parse_special: bool, add_special: bool) -> list[int]:
        chosen = self._parsing if parse_special else self._plain
        return list(chosen.encode_batch_fast([text], add_special_tokens=add_special)[0].ids)

    def locate(self, text: str, parse_special: bool, add_special: bool) -> list[Located]:
        chosen = self._parsing if parse_special else self._plain
        [found] = chosen.encode_batch([text], add_special_tokens=add_special)
        return [(token, *span) for token, span in zip(found.ids, found.offsets, strict=True)]
