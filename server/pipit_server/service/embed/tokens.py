"""The tokens that an encoder reads, for a caller who wants to count or see them."""

import reprlib
from array import array
from collections.abc import Sequence
from functools import cache

from pipit_model.text.tokenizer import TextError
from pipit_server.errors import InvalidRequest, TooLarge
from pipit_server.service.admission.call import Call
from pipit_server.service.embed.served import ITEM_OVERHEAD, ServedEncoder
from pipit_server.service.generate.text_model import MAX_DECODED_BYTES, MAX_PIECES, TokenSpans
from pipit_server.validation import too_long


async def tokenize(
    call: Call,
    model: ServedEncoder,
    texts: Sequence[str],
    param: str,
    *,
    add_special_tokens: bool,
    for_pieces: bool = True,
) -> list[TokenSpans]:
    """Whole, however long they are. The special tokens around a text lie at (0, 0)."""

    def work() -> list[TokenSpans]:
        results, count = [], 0
        shared: dict[int, int] = {}  # one object for each id, which saves most of the memory
        for text in texts:
            ids, starts, ends = list[int](), array("i"), array("i")
            for part in model.reader.locate_in_parts(text, add_special_tokens):
                call.check()
                if (count := count + len(part)) > MAX_PIECES and for_pieces:
                    cause = f"has more than the limit of {MAX_PIECES:,} tokens with their places"
                    raise TooLarge(f"`{param}` {cause}", param)
                ids += (shared.setdefault(token, token) for token, _, _ in part)
                starts.extend(start for _, start, _ in part)
                ends.extend(end for _, _, end in part)
            results.append(TokenSpans(ids, starts, ends))
        return results

    model.admit_unless_small(call, size := sum(map(len, texts)) + ITEM_OVERHEAD * len(texts))
    try:
        return await call.run(size, work)
    except TextError as error:
        raise InvalidRequest(f"`{param}`: {error}", param) from None


async def detokenize(call: Call, model: ServedEncoder, ids: list[int]) -> str:
    """What the tokenizer's normalizer took away, such as capitals, does not come back."""
    tokenizer, count = model.reader.tokenizer, model.reader.vocab_size

    @cache
    def size_of(token: int) -> int:
        if not 0 <= token < count:
            cause = f"but {model.name}'s ids are 0 to {count - 1}"
            message = f"`tokens` has the token id {reprlib.repr(token)}, {cause}"
            raise InvalidRequest(message, "tokens")
        return len(model.reader.piece(token).encode())

    def work() -> str:
        if (size := sum(size_of(token) for token in ids)) > MAX_DECODED_BYTES:
            raise too_long("the text of `tokens`", size, "bytes", MAX_DECODED_BYTES, "tokens")
        # Only the batched call lets go of the GIL.
        return str(tokenizer.decode_batch([ids], skip_special_tokens=False)[0])

    model.admit_unless_small(call, len(ids))
    return await call.run(len(ids), work)
