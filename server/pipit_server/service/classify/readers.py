"""Has uploads decoded in the sandbox, since a file of 2 KB can cost its library gigabytes.

Nobody can tell that cost beforehand, so each file first gets a brief try. One that needs more
starts again among the long ones, where it keeps no ordinary file waiting.
"""

import contextlib
import logging
import pickle
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from pipit_model.classifiers.table_input import TableInput
from pipit_model.inputs.errors import InputError, InputTooLargeError
from pipit_model.inputs.pictures import ImageInput
from pipit_server.engine.host import keep_freed_blocks
from pipit_server.errors import Internal
from pipit_server.sandbox import limits
from pipit_server.sandbox.job_loop import JobError, Order
from pipit_server.sandbox.jobs import ChildEnded, Pool
from pipit_server.service.admission.call import Call
from pipit_server.service.classify import picture_reader, table_reader

logger = logging.getLogger(__name__)

CPU_SECONDS = 120  # the largest workbook takes about a third of this


class _UploadKind(NamedTuple):
    noun: str
    function: Callable[..., Iterator[Any]]  # its module has the launcher's `prepare`
    brief_seconds: float
    memory_mib: int
    advice: str  # for one that needs more memory


_TABLES = _UploadKind("table", table_reader.read_upload, 0.3, 160, "send it in parts, or as CSV")
_PICTURES = _UploadKind(
    "image", picture_reader.decode, 3, picture_reader.MEMORY_MIB, "send it as a JPEG, or smaller"
)

_pools = WeakValueDictionary[_UploadKind, Pool]()  # each ends with the last model that uses it


class UploadReader:
    """For one model's uploads."""

    def __init__(self, model_input: TableInput | ImageInput) -> None:
        self._kind = kind = _TABLES if isinstance(model_input, TableInput) else _PICTURES
        self._pool = _pools.setdefault(kind, Pool(f"{kind.function.__module__}:prepare"))
        self._pickled_input = pickle.dumps(model_input)
        if kind is _PICTURES:  # a model of tables may never be sent more than JSON and CSV
            self._pool.start()
            keep_freed_blocks(8 << 20)  # or each picture's buffers would be faulted in afresh

    async def read(self, call: Call, *arguments: Any) -> AsyncGenerator[Any, None]:
        """The values that are made of one upload. Closing this ends the work.

        Raises InputError if the upload cannot be read, or not within the limits.
        """
        kind, is_long, given, resumptions = self._kind, False, 0, 0
        tiers = call.lanes.tables if kind is _TABLES else call.lanes.pictures
        while True:
            slots = tiers.long if is_long else tiers.brief
            seconds = CPU_SECONDS if is_long else kind.brief_seconds
            inputs = self._pickled_input, is_long, *arguments
            order = Order(kind.function, inputs, kind.memory_mib, seconds, is_long, given)
            await slots.take(call.caller)
            try:
                async with contextlib.aclosing(self._pool.run(order)) as replies:
                    while not (reply := await anext(replies)).is_last:
                        yield reply.value
                        given, resumptions = given + 1, 0
                if reply.error:
                    raise reply.error(reply.value)
                break
            except picture_reader.LargePicture:
                is_long = True
            except JobError as error:
                raise _failure(call, error) from None
            except ChildEnded as ending:
                if ending.status in (limits.OUT_OF_TIME, limits.OUT_OF_MEMORY, limits.CRASHED):
                    if is_long:
                        raise _past_a_limit(kind, ending.status) from None
                    is_long = True
                elif (resumptions := resumptions + 1) > limits.MOST_RESUMPTIONS:
                    raise _failure(call, ending) from None
            finally:
                slots.release(call.caller)
        yield reply.value  # the last, with the slot already free for the next upload


def _past_a_limit(kind: _UploadKind, status: int) -> InputError:
    if status == limits.CRASHED:
        return InputError(f"reading the {kind.noun} crashes its library: it is damaged")
    memory = f"{kind.memory_mib} MiB of memory: {kind.advice}"
    limit = f"{CPU_SECONDS} s of CPU time" if status == limits.OUT_OF_TIME else memory
    return InputTooLargeError(f"reading the {kind.noun} takes more than the limit of {limit}")


def _failure(call: Call, cause: Exception) -> Internal:
    logger.error("The reader of call %s failed: %s", call.id, cause)
    return Internal(f"the reader failed; the log has the cause, under {call.id}")
