"""One request's progress through the engine."""

import hashlib
from array import array
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from pipit_model.kernels.definitions import PAGE_TOKENS
from pipit_server.engine.decoder.messages import Finish, Logprobs, Request

NO_ROW = -1


class Constraint(Protocol):
    """Limits which token may come next."""

    @property
    def is_ready(self) -> bool:
        """Whether it has the next token's mask. Steps leave the sequence out until it does."""

    @property
    def forced(self) -> list[int]:
        """Tokens that almost surely come next. A step feeds them as guesses."""

    def fill_masks(self, masks: NDArray[np.int32]) -> None:
        """Write rows of `Draws.masks`: the next token's, and one after each forced token fed."""

    def advance(self, token: int) -> None: ...


class Sequence:
    """It has known tokens and computed tokens, and a step spends its budget on the difference."""

    def __init__(
        self,
        request: Request,
        constraint: Constraint | None = None,
        short_length: int | None = None,
    ) -> None:
        self.request = request
        self.constraint = constraint
        self.tokens = [*request.prompt_ids, *request.output_ids]  # accepted ones only
        self.prompt_length = len(request.prompt_ids)
        self.max_length = self.prompt_length + request.max_tokens
        # How many tokens the model's state covers, or will once the planned steps have run.
        self.computed = 0
        # The first position that no planned step scores or draws. It runs ahead of `tokens`
        # while a step is in flight.
        self.next_draw = 1 if request.score_prompt and not request.output_ids else len(self.tokens)
        self.prepared_length = 0  # up to here, a decoding step needs nothing of the state pool
        self.is_scored = request.score_prompt or request.sampling.logprobs is not None
        self.prompt_logprobs: list[Logprobs] = []
        self.pages: list[int] = []
        self._page_hashes: list[bytes] = []
        # Layers with a sliding window have other pages, of which the first `passed_pages` are gone.
        self.window_pages: list[int] = []
        self.passed_pages = 0
        self.seen_before = 0  # how many of its tokens had cached pages when it was admitted
        self.recurrence: tuple[int, ...] = ()  # for its next chunk, as recurrent.py plans it
        self.row = NO_ROW  # in the sampling state, while it runs
        self.is_over = False
        # With LongRoPE, a sequence that outgrows this length has all its keys computed anew with
        # the long context's angles, which it selects by shifting its positions.
        self._short_length = short_length
        self.position_shift = 0

    def page_hash(self, index: int) -> bytes:
        """Names the state after this page: its tokens, all before them, and who may see them."""
        hashes, request = self._page_hashes, self.request
        while len(hashes) <= index:
            start = len(hashes) * PAGE_TOKENS
            salt = f"{request.model} {self.position_shift} {request.caller}".encode()
            tokens = array("i", self.tokens[start : start + PAGE_TOKENS]).tobytes()
            hashes.append(hashlib.sha256((hashes[-1] if hashes else salt) + tokens).digest())
        return hashes[index]

    @property
    def settled(self) -> int:
        """How many of the computed tokens are accepted ones, which are never rolled back."""
        return min(self.computed, len(self.tokens))

    @property
    def steady_length(self) -> int:
        """How many of its tokens can be fed before it ends or needs LongRoPE's long angles."""
        may_switch = self._short_length and not self.position_shift
        return min(self.max_length - 1, (may_switch and self._short_length) or self.max_length)

    @property
    def needs_long_rope(self) -> bool:
        return self.steady_length < max(len(self.tokens), self.next_draw) < self.max_length

    def switch_to_long_rope_if_due(self) -> None:
        """Only for a waiting sequence, which has no state to lose."""
        if self._short_length and self.needs_long_rope:
            self.position_shift, self._page_hashes = self._short_length, []

    @property
    def uncomputed(self) -> int:
        """Tokens that are ready to be fed, counting one that the device is still drawing."""
        if self.next_draw >= self.max_length:
            return 0  # its last token is on the way
        if self.constraint and not self.constraint.is_ready:
            return 0
        return max(len(self.tokens), self.next_draw) - self.computed

    def accept(self, token: int) -> Finish | None:
        self.tokens.append(token)
        if token in self.request.stop_token_ids:
            return "stop"
        if self.constraint:
            self.constraint.advance(token)
        return "length" if len(self.tokens) >= self.max_length else None

    def roll_back(self) -> None:
        """Forget the work done on guessed tokens that were not accepted."""
        self.next_draw = len(self.tokens)
        self.computed = len(self.tokens) - 1
