"""The life of a child that runs jobs, one after another. A job is a generator of values."""

import os
import pickle
import socket
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

from pipit_model.inputs.errors import InputError
from pipit_server.logs import trace_without_message
from pipit_server.sandbox import limits
from pipit_server.sandbox.launcher import NUMBER

_MOST_KEPT_BYTES = 64 << 20  # a child that has grown by more ends after its job
_ORDER_MIB = 256  # enough to read the largest order, whatever limit the last job left
_NICENESS = 5


class Order(NamedTuple):
    """What a child is sent."""

    function: Callable[..., Iterator[Any]]  # it must give at least one value
    arguments: tuple[Any, ...]
    memory_mib: int
    cpu_seconds: float
    is_long: bool  # a long job runs at low priority, and its child is not used again
    skip: int  # values that the caller has had from an earlier child


class Reply(NamedTuple):
    """What a child sends for each value, pickled, after the pickle's length."""

    value: Any
    is_last: bool
    error: type[Exception] | None = None  # that the job raised; `value` is then its message


class JobError(Exception):
    """A fault of our own. The message says where it arose, and quotes no input."""


@lru_cache(maxsize=8)
def unpickled(data: bytes) -> Any:
    """Unpickles an argument that many jobs share only once, so that it keeps its caches."""
    return pickle.loads(data)


def serve_jobs(link: socket.socket) -> None:
    """A job may raise an InputError, which is then raised in its caller."""
    stream = link.makefile("rb")
    while limits.bytes_grown() < _MOST_KEPT_BYTES:
        limits.limit_memory(_ORDER_MIB)
        for reply in _replies(pickle.load(stream)):
            if reply.is_last:
                limits.limit_time(0)  # or the rest of this job's timer could end the next job
            data = pickle.dumps(reply, pickle.HIGHEST_PROTOCOL)
            link.sendall(NUMBER.pack(len(data)) + data)


def _replies(order: Order) -> Iterator[Reply]:
    limits.limit_memory(order.memory_mib)
    limits.limit_time(order.cpu_seconds)
    if order.is_long:
        os.nice(_NICENESS)
    try:
        values = islice(order.function(*order.arguments), order.skip, None)
        held = next(values)
        for value in values:
            yield Reply(held, is_last=False)
            held = value
        yield Reply(held, is_last=True)
    except MemoryError:
        raise
    except InputError as error:
        yield Reply(str(error), True, type(error))
    except Exception as error:
        yield Reply(trace_without_message(error), True, JobError)
