"""Guesses a token by what followed the last few before, in this sequence or earlier replies."""

from collections.abc import Iterator

from pipit_server.engine.drafting.earlier_replies import LONGEST_NGRAM, EarlierReplies, Follower
from pipit_server.engine.drafting.estimates import Acceptance, Guess

_MATCH_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 24)
_WINDOW = 8192  # tokens of the sequence that are searched
_BANDS = 12  # of a guess's prior chance. What each band is really worth is learnt.


class Lookup:
    """For one sequence. `acceptance` and `replies` belong to its caller."""

    def __init__(self, acceptance: Acceptance, replies: EarlierReplies) -> None:
        self._acceptance, self._replies = acceptance, replies
        self._text = ""  # one character for each token, so that `str.rfind` does the searching
        self._read = 0

    def guesses(self, tokens: list[int], guessed: list[int]) -> Iterator[Guess]:
        """What should follow the accepted `tokens` and those `guessed`, a token at a time."""
        new = tokens[max(self._read, len(tokens) - _WINDOW) :]
        self._text, self._read = self._text[-_WINDOW:] + "".join(map(chr, new)), len(tokens)
        text = self._text + "".join(map(chr, guessed))
        recent = tokens[-LONGEST_NGRAM:] + guessed
        while guess := self._likelier(self._from_sequence(text), self._from_replies(recent)):
            yield guess
            text += chr(guess.token)
            recent.append(guess.token)

    def _from_sequence(self, text: str) -> Guess | None:
        """What came after the latest of the longest matches."""
        longest, end = 0, len(text) - 1
        for length in _MATCH_LENGTHS:
            if (at := text.rfind(text[-length:], 0, end)) < 0:
                break
            longest, end = length, at + length
        if not longest:
            return None
        prior = longest / (longest + 4)
        return self._acceptance.rate(ord(text[end]), ("sequence", longest), prior)

    def _from_replies(self, recent: list[int]) -> Guess | None:
        if not (followers := self._replies.followers(recent)):
            return None
        best = max(followers, key=_prior)
        prior = _prior(best)
        return self._acceptance.rate(best.token, ("replies", int(prior * _BANDS)), prior)

    def _likelier(self, own: Guess | None, earlier: Guess | None) -> Guess | None:
        if not (own and earlier):
            return own or earlier
        if own.token != earlier.token:
            return own if own.chance > earlier.chance else earlier
        prior = 1 - (1 - own.chance) * (1 - earlier.chance)
        return self._acceptance.rate(own.token, ("both", int(prior * _BANDS)), prior)


def _prior(follower: Follower) -> float:
    """It rises with the token's share of the votes, and with the n-gram's length."""
    votes = (follower.lead + follower.seen) / 2
    return votes / (follower.seen + 0.4) * follower.length / (follower.length + 1.5)
