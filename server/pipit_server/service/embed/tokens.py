"""The tokens that an encoder reads, for a caller who wants to count or see them."""

import reprlib
from array import array
from collections.abc import Sequence
from functools import cache

from pipit_model.encoders.text_reader import TextReader
from pipit_server.errors import InvalidRequest, TooLarge
from pipit_server.service.generate.text_model import (
    MAX_DECODED_BYTES,
    MAX_PIECES,
    Check,
    TokenSpans,
    checked,
)
from pipit_server.validation import too_long


def locate_tokens(
    reader: TextReader,
    texts: Sequence[str],
    param: str,
    check: Check,
    *,
    add_special_tokens: bool,
    for_pieces: bool,
) -> list[TokenSpans]:
    """Whole, however long they are. The special tokens around a text lie at (0, 0)."""
    results, count = [], 0
    shared: dict[int, int] = {}  # one object for each id, which saves most of the memory
    for text in texts:
        ids, starts, ends = list[int](), array("i"), array("i")
        for part in checked(reader.locate_in_parts(text, add_special_tokens), param, check):
            if (count := count + len(part)) > MAX_PIECES and for_pieces:
                cause = f"has more than the limit of {MAX_PIECES:,} tokens with their places"
                raise TooLarge(f"`{param}` {cause}", param)
            ids += (shared.setdefault(token, token) for token, _, _ in part)
            starts.extend(start for _, start, _ in part)
            ends.extend(end for _, _, end in part)
        results.append(TokenSpans(ids, starts, ends))
    return results


def decode(reader: TextReader, model_name: str, ids: list[int]) -> str:
    """What the tokenizer's normalizer took away, such as capitals, does not come back."""

    @cache
    def size_of(token: int) -> int:
        if not 0 <= token < reader.vocab_size:
            cause = f"but {model_name}'s ids are 0 to {reader.vocab_size - 1}"
            message = f"`tokens` has the token id {reprlib.repr(token)}, {cause}"
            raise InvalidRequest(message, "tokens")
        return len(reader.piece(token).encode())

    if (size := sum(size_of(token) for token in ids)) > MAX_DECODED_BYTES:
        raise too_long("the text of `tokens`", size, "bytes", MAX_DECODED_BYTES, "tokens")
    # Only the batched call lets go of the GIL.
    return str(reader.tokenizer.decode_batch([ids], skip_special_tokens=False)[0])
