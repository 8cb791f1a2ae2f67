"""Gives up on clients that stall, with one timer for all messages and not one for each."""

import asyncio
import time
from collections.abc import Awaitable
from typing import Any

import grpc

from pipit_server.errors import TooSlow


class Transfers:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._deadlines: dict[Any, float] = {}  # by task, with the earliest first
        self._has_timer = False

    async def await_one(self, transfer: Awaitable[object]) -> object:
        """Awaits the reading or the writing of one message."""
        task = asyncio.current_task()
        self._deadlines[task] = time.monotonic() + self._seconds
        if not self._has_timer:
            self._cancel_the_overdue()
        try:
            return await transfer
        except asyncio.CancelledError:
            if task in self._deadlines or (task and task.uncancel()):
                raise
            limit = f"the limit of {self._seconds:g} s"
            raise TooSlow(f"a message was not sent or not read within {limit}") from None
        except (grpc.aio.BaseError, asyncio.InvalidStateError) as error:
            raise asyncio.CancelledError from error  # the client has left; gRPC has yet to say so
        finally:
            self._deadlines.pop(task, None)

    def _cancel_the_overdue(self) -> None:
        for task, deadline in list(self._deadlines.items()):
            if (left := deadline - time.monotonic()) > 0:
                asyncio.get_running_loop().call_later(left, self._cancel_the_overdue)
                break
            del self._deadlines[task]
            task.cancel()
        self._has_timer = bool(self._deadlines)
