"""Tokenizes a long text a window at a time, since a tokenizer needs hundreds of bytes a token.

Neighbouring windows overlap, and are joined only where they agree on a long stretch of tokens.
The result is then the whole text's, because BPE's is the one split in which every two neighbours
would also be split so by themselves.
"""

from collections.abc import Callable, Iterator

from pipit_model.text.tokenizer.backends import Located

WINDOW_CHARACTERS = 32_768
_LARGEST_WINDOW = 1 << 20
_STRETCH = 512  # characters; the overlap is the stretch and a margin as wide on each side


def in_windows(text: str, locate: Callable[[str], list[Located]]) -> Iterator[list[Located]]:
    """Yields the tokens of `locate(text)` in parts."""

    def read(start: int, size: int) -> list[Located]:
        found = locate(text[start : start + size])
        # BOS and EOS have no place in the text, and keep the span (0, 0).
        return [
            (t, start + left, start + right) if right else (t, 0, 0) for t, left, right in found
        ]

    start, size, given = 0, WINDOW_CHARACTERS, 0
    tokens = read(start, size)
    while (end := start + size) < len(text):
        low, high = end - 2 * _STRETCH, end - _STRETCH
        # The next window starts at a token, or in a repetitive text the two might never agree.
        next_start = next((left for _, left, _ in tokens if left >= low - _STRETCH), low)
        following = read(next_start, WINDOW_CHARACTERS)
        ours, theirs = _between(tokens, low, high), _between(following, low, high)
        # How a run of whitespace is split depends on how it ends, however far away that is.
        if tokens[ours] == following[theirs] != [] and not text[low:high].isspace():
            yield tokens[given : ours.start]
            start, size, given, tokens = next_start, WINDOW_CHARACTERS, theirs.start, following
        elif (size := 2 * size) <= _LARGEST_WINDOW:
            tokens = read(start, size)
        else:
            raise ValueError(f"the limit is {_LARGEST_WINDOW:,} characters that cannot be cut")
    yield tokens[given:]


def _between(tokens: list[Located], low: int, high: int) -> slice:
    inside = [at for at, (_, left, right) in enumerate(tokens) if low <= left and right <= high]
    return slice(inside[0], inside[-1] + 1) if inside else slice(0, 0)
