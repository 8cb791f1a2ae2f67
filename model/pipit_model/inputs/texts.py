"""Tokenized texts, end to end."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]


@dataclass(frozen=True)
class Texts:
    """N texts of T tokens in all."""

    tokens: Ints  # [2, T] each one's id, and its type
    lengths: Ints  # [N]
    unpooled: Ints  # [N] how many of a text's first tokens pooling leaves out, such as a prompt

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, texts: slice) -> "Texts":
        first, end, _ = texts.indices(len(self))
        if end - first == len(self):
            return self
        tokens = self.tokens[:, self.starts[first] : self.starts[end]]
        return Texts(tokens, self.lengths[texts], self.unpooled[texts])

    @cached_property
    def starts(self) -> Ints:
        """[N + 1]"""
        starts = np.zeros(len(self) + 1, np.int32)
        np.cumsum(self.lengths, out=starts[1:])
        return starts

    @property
    def places(self) -> Ints:
        """[T] each token's place in its text."""
        return np.arange(self.tokens.shape[1], dtype=np.int32) - self.starts[:-1].repeat(
            self.lengths
        )

    @classmethod
    def join(cls, parts: Sequence["Texts"]) -> "Texts":
        columns = zip(*((x.tokens, x.lengths, x.unpooled) for x in parts), strict=True)
        return parts[0] if len(parts) == 1 else cls(*map(np.hstack, columns))
