"""When a call is tried again, and how long it may take in all."""

import math
import random
import time

from pipit_client.errors import DeadlineExceeded, Overloaded, PipitError, Unavailable

_FIRST_PAUSE = 0.25
_LONGEST_PAUSE = 8.0


class Attempts:
    """One call's time and retries. Its timeout covers every attempt and the pauses between them."""

    def __init__(self, timeout: float, retries: int) -> None:
        if retries < 0:
            raise ValueError(f"retries must be 0 or more, but is {retries!r}")
        if not 0 < timeout < math.inf:
            raise ValueError(
                f"the timeout must be a positive number of seconds, but is {timeout!r}"
            )
        self._timeout = min(timeout, 1e7)  # sockets and gRPC overflow on huge ones
        self._deadline = time.monotonic() + self._timeout
        self._retries, self._pause = retries, _FIRST_PAUSE

    def for_call(self, timeout: float | None) -> "Attempts":
        """A new budget that starts now, with the call's timeout or else the client's."""
        return Attempts(self._timeout if timeout is None else timeout, self._retries)

    def seconds_left(self) -> float:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise self.too_late()
        return left

    def too_late(self) -> DeadlineExceeded:
        return DeadlineExceeded(f"not finished within its timeout of {self._timeout:g} s")

    def forbid_retries(self) -> None:
        """Once the caller has seen part of a reply, another attempt would repeat it."""
        self._retries = 0

    def pause_after(self, error: PipitError) -> float:
        """The seconds to wait before the next attempt. Raises `error` if there is to be none."""
        # At least what the server asked for, and spread out so that a crowd does not return as one.
        pause = max(error.retry_after or 0, self._pause) * random.uniform(1, 1.25)
        can_help = isinstance(error, Overloaded | Unavailable)
        if not (can_help and self._retries and time.monotonic() + pause < self._deadline):
            raise error
        self._retries -= 1
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        return pause
