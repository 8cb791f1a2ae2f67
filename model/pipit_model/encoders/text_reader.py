"""Turns texts and pairs into a model's tokens, cut where sentence-transformers cuts them."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.encoders.checkpoint import EncoderCheckpoint
from pipit_model.encoders.pair_template import PairTemplate
from pipit_model.encoders.tokenizer import build_tokenizer, read_settings
from pipit_model.inputs.texts import Texts
from pipit_model.text.tokenizer.backends import Located
from pipit_model.text.tokenizer.long_texts import WINDOW_CHARACTERS, in_windows
from pipit_model.text.tokenizer.tokenizer import TextError, explaining_failure

Item = str | Sequence[str]  # a text, or a pair
Check = Callable[[], None]  # is called now and then, and may raise to end the work

CHARACTERS_A_TOKEN = 6  # more than in most prose
_SPARE_TOKENS = 32  # since the last tokens before a cut may depend on what follows
_SPACE_MARK = "\u2581"  # SentencePiece's
_PAIR_TEMPLATE = "a chat template that shows the messages with the roles `query` and `document`"


class ReadOptions(NamedTuple):
    """How a request's texts are read."""

    prompt: str = ""  # goes before each
    truncates: bool = True
    from_left: bool | None = None  # None: as the tokenizer says
    second_limit: int | None = None  # a pair's second text is cut to this, whatever `truncates` is
    first_name: str = "its first text"  # of a pair, for messages


class TooLongError(TextError):
    """A text does not fit, and may not be cut."""


class _BareTokens(NamedTuple):
    """One text's tokens, without special ones."""

    ids: list[int]  # perhaps only as many as can be kept
    length: int
    located: Sequence[Located] = ()  # the same tokens with their places, from `_read_long`


_Prefixed = tuple[str, str]  # a prompt and a text
Known = dict[_Prefixed, _BareTokens]


class _Template(NamedTuple):
    """The special ids before, between and after the texts; and the type of each part in turn."""

    specials: list[list[int]]
    special_types: list[list[int]]
    text_types: list[int]


class TextReader:
    def __init__(self, checkpoint: EncoderCheckpoint, folder: Path, cap: int | None) -> None:
        chain, settings = checkpoint.chain, read_settings(folder)
        self.tokenizer = build_tokenizer(settings, lowers_text=chain.lowers_text)
        self._checkpoint, self._pools_the_prompt = checkpoint, chain.pools_the_prompt
        config = settings.config
        stated = config.get("model_max_length")
        limit = chain.max_tokens or (stated if type(stated) is int and stated > 0 else None)
        self.limit = min(filter(None, (limit, checkpoint.body.context_length, cap)))
        self._cuts_from_left = config.get("truncation_side") == "left"
        usual = ["token_type_ids"] if settings.class_name == "BertTokenizer" else []
        has_types = "token_type_ids" in str(config.get("model_input_names", usual))
        self._templates = {
            count: self._find_template(count, has_types and checkpoint.token_types > 1)
            for count in (1, 2)
        }
        self._pair_template = (
            PairTemplate.find(settings) if checkpoint.may_have_pair_template else None
        )
        if chain.reads_messages and not self._pair_template:
            raise CheckpointError(f"{folder} lacks {_PAIR_TEMPLATE}, which its chain asks for")
        self.special_ids = self._templates[1].specials  # those before a text, and those after it
        self.vocab_size = self.tokenizer.get_vocab_size()
        if self.limit <= sum(map(len, self._templates[2].specials)) + 1:
            raise CheckpointError(f"a context of {self.limit} tokens leaves no room for a text")

    def read(
        self, items: Sequence[Item], how: ReadOptions, known: Known, check: Check = lambda: None
    ) -> tuple[Texts, list[int], dict[int, TextError]]:
        """The tokens, the items that were cut, and the errors of those that cannot be read.

        One token stands in for an unreadable item. `known` keeps a reranker's query between calls.
        """
        if how.from_left is None:
            how = how._replace(from_left=self._cuts_from_left)
        groups = [self._prefixed(item, how.prompt) for item in items]
        # A templated pair is cut as text, so it needs the places that `_read_long` finds.
        plain = (group for group in groups if not self._is_templated(group))
        unknown = {key for group in plain for key in group} - known.keys()
        if how.truncates and not how.from_left and all(len(group) == 1 for group in groups):
            known |= self._read_beginnings(unknown)
        short = [key for key in unknown - known.keys() if len(key[1]) <= WINDOW_CHARACTERS]
        known |= zip(short, self._tokenize(list(map("".join, short))), strict=True)
        rows, cut, errors = [], [], {}
        for at, group in enumerate(groups):
            try:
                for key in group:
                    if key not in known or (self._is_templated(group) and not known[key].located):
                        known[key] = self._read_long("".join(key), how, len(group) > 1, check)
                ids, types, was_cut = self._assemble(group, known, how)
            except TextError as error:
                errors[at], ids, types, was_cut = error.with_traceback(None), [0], [0], False
            rows.append((ids, types))
            cut += [at] * was_cut
        for key in known.keys() - groups[-1][:-1]:
            del known[key]
        columns = [list(itertools.chain(*column)) for column in zip(*rows, strict=True)]
        lengths = np.array([len(ids) for ids, _ in rows], np.int32)
        if (padding := self._checkpoint.padding_id) is None:
            unpooled = np.minimum(lengths - 1, self._count_unpooled(how.prompt))
        else:
            unpooled = np.array([_last_before(padding, ids) for ids, _ in rows], np.int32)
        return Texts(np.array(columns, np.int32), lengths, unpooled), cut, errors

    def locate_in_parts(self, text: str, add_special: bool) -> Iterator[list[Located]]:
        """All of a text's tokens, for a caller that may want to stop early."""
        before, after = self.special_ids if add_special else ([], [])
        yield [(token, 0, 0) for token in before]
        with explaining_failure():
            yield from in_windows(text, self._locate)
        yield [(token, 0, 0) for token in after]

    def piece(self, token: int) -> str:
        """One token's text, with any leading space or `##`."""
        stored: str = self.tokenizer.id_to_token(token) or ""
        if stored.startswith(_SPACE_MARK):  # decoding would take it for the start of a text
            return stored.replace(_SPACE_MARK, " ")
        return str(self.tokenizer.decode([token], skip_special_tokens=False))

    def _is_templated(self, texts: Sized) -> bool:
        return self._pair_template is not None and len(texts) == 2

    def _prefixed(self, item: Item, prompt: str) -> list[_Prefixed]:
        """A chat template has a place of its own for the prompt."""
        texts = [item] if isinstance(item, str) else item
        return list(zip(("" if self._is_templated(texts) else prompt, ""), texts, strict=False))

    def _tokenize(self, texts: list[str]) -> list[_BareTokens]:
        with explaining_failure():
            found = self.tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [_BareTokens(encoding.ids, len(encoding)) for encoding in found]

    def _read_beginnings(self, keys: Iterable[_Prefixed]) -> Known:
        """Of texts that will be cut, only enough words. Those that fall short are left out."""
        enough = self.limit + _SPARE_TOKENS
        size = min(enough * CHARACTERS_A_TOKEN, WINDOW_CHARACTERS)
        long = [key for key in keys if len(key[1]) > 2 * size]
        beginnings = [prompt + text[:size].rpartition(" ")[0] for prompt, text in long]
        found = self._tokenize(beginnings) if long else []
        return {key: bare for key, bare in zip(long, found, strict=True) if bare.length > enough}

    def _read_long(self, text: str, how: ReadOptions, is_paired: bool, check: Check) -> _BareTokens:
        """Stops at the limit, unless a refusal or the cut of a pair needs the whole length."""
        kept, count = deque[Located](maxlen=self.limit if how.from_left else None), 0
        parts = in_windows(text, self._locate)
        while count <= self.limit or is_paired or how.from_left or not how.truncates:
            check()
            with explaining_failure():
                if (part := next(parts, None)) is None:
                    break
            if how.from_left or count < self.limit:
                kept.extend(part)
            count += len(part)
        return _BareTokens([token for token, _, _ in kept], count, list(kept))

    def _locate(self, text: str) -> list[Located]:
        [found] = self.tokenizer.encode_batch([text], add_special_tokens=False)
        return [(token, *span) for token, span in zip(found.ids, found.offsets, strict=True)]

    def _assemble(
        self, group: list[_Prefixed], known: Known, how: ReadOptions
    ) -> tuple[list[int], list[int], bool]:
        """An item's ids and types, and whether it was cut."""
        texts = [known[key] for key in group]
        counts = [text.length for text in texts]
        wanted = [counts[0], *(min(count, how.second_limit or count) for count in counts[1:])]
        if self._is_templated(group):
            ids, kept = self._fill_template([text for _, text in group], texts, wanted, how)
            types = [0] * len(ids)
        else:
            ids, types, kept = self._join(texts, wanted, how)
        if kept != wanted and not how.truncates:
            share = f" ({counts[0]:,} of them in {how.first_name})" if len(texts) == 2 else ""
            raise TooLongError(
                f"it has {sum(wanted) + len(ids) - sum(kept):,} tokens{share}, over the limit of "
                f"{self.limit:,} tokens: shorten it, or allow a cut with `truncate` in the request "
                "or with --truncate"
            )
        if not ids:
            raise TextError("it has no tokens, and this model adds none of its text")
        if (highest := max(ids)) >= self._checkpoint.vocab_size:
            raise TextError(f"its token {highest} is not among the model's, which end before it")
        return ids, types, kept != counts

    def _join(
        self, texts: list[_BareTokens], wanted: list[int], how: ReadOptions
    ) -> tuple[list[int], list[int], list[int]]:
        """The ids and types with the tokenizer's special tokens, and what each text keeps."""
        template = self._templates[len(texts)]
        if len(texts) == 1 and self._checkpoint.chain.reads_messages:
            raise TextError("this model reads only pairs of texts")
        if len(texts) == 2 and not template.specials[1] and len(set(template.text_types)) == 1:
            raise TextError(
                "this model's tokenizer would run the two texts together. Join them as in its "
                f"training and classify the one text, or give a reranker {_PAIR_TEMPLATE}"
            )
        kept = _longest_first(wanted, self.limit - sum(map(len, template.specials)))
        ids, types = list(template.specials[0]), list(template.special_types[0])
        for at, (text, count) in enumerate(zip(texts, kept, strict=True)):
            ids += text.ids[len(text.ids) - count :] if how.from_left else text.ids[:count]
            ids += template.specials[at + 1]
            types += [template.text_types[at]] * count + template.special_types[at + 1]
        return ids, types, kept

    def _fill_template(
        self, pair: list[str], bare: list[_BareTokens], wanted: list[int], how: ReadOptions
    ) -> tuple[list[int], list[int]]:
        """Tokens merge where a text meets the template, so each cut is rendered and counted."""
        assert self._pair_template
        room = self.limit
        while room >= sum(map(bool, wanted)):
            kept = _longest_first(wanted, room)
            cut = [_cut(*text, how) for text in zip(pair, bare, kept, strict=True)]
            ids = self._pair_template.encode(how.prompt, cut)
            if len(ids) <= self.limit:
                return ids, kept
            room = sum(kept) - (len(ids) - self.limit)
        raise TextError(f"the model's template leaves it no room in {self.limit:,} tokens")

    def _count_unpooled(self, prompt: str) -> int:
        if self._pools_the_prompt or not prompt:
            return 0
        ids, added = self.tokenizer.encode(prompt).ids, self.tokenizer.get_added_tokens_decoder()
        return len(ids) - bool(ids and ids[-1] in added and added[ids[-1]].special)

    def _find_template(self, count: int, has_types: bool) -> _Template:
        """Encodes a sample, since a tokenizer has several ways to describe its template."""
        try:
            found = self.tokenizer.encode("a", "a" if count == 2 else None)
        except Exception as error:  # the library raises nothing narrower
            raise CheckpointError(f"the tokenizer is not usable: {error}") from None
        template = _Template([[]], [[]], [])
        for token, kind, text in zip(found.ids, found.type_ids, found.sequence_ids, strict=True):
            type_id = min(kind, 1) if has_types else 0
            if text is None:
                template.specials[-1].append(token)
                template.special_types[-1].append(type_id)
            elif text == len(template.text_types):
                template.text_types.append(type_id)
                template.specials.append([])
                template.special_types.append([])
        if len(template.text_types) != count:
            raise CheckpointError("the tokenizer is not usable: it gives no token for the text `a`")
        return template


def _cut(text: str, bare: _BareTokens, count: int, how: ReadOptions) -> str:
    """The part of the text that holds `count` of its tokens."""
    if count == bare.length:
        return text
    return text[bare.located[-count][1] :] if how.from_left else text[: bare.located[count - 1][2]]


def _last_before(padding: int, ids: list[int]) -> int:
    """The place of the last token that is not padding."""
    return next((at for at in reversed(range(len(ids))) if ids[at] != padding), 0)


def _longest_first(lengths: list[int], room: int) -> list[int]:
    """The longer text gives way until both are as long, and keeps the odd token."""
    if len(lengths) == 1:
        return [min(lengths[0], room)]
    first, second = lengths
    shorter = min(first, second, room // 2)
    longer = min(max(first, second), room - shorter)
    return [longer, shorter] if first > second else [shorter, longer]
