"""Has uploads decoded in the sandbox, since a file of 2 KB can cost its library gigabytes.

Nobody can tell that cost beforehand, so each file first gets a brief try. One that needs more
starts again among the long ones, where it keeps no ordinary file waiting.
"""

import contextlib
import logging
import pickle
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from pipit_model.classifiers.table_input import TableInput
from pipit_model.inputs.errors import InputError, InputTooLargeError
from pipit_model.inputs.pictures import ImageInput
from pipit_server.engine.host import keep_freed_blocks
from pipit_server.errors import Internal
from pipit_server.sandbox import limits
from pipit_server.sandbox.job_loop import JobError, Order
from pipit_server.sandbox.jobs import ChildEnded, Job, Pool
from pipit_server.service.admission.call import Call
from pipit_server.service.admission.lanes import Tiers
from pipit_server.service.classify import picture_reader, table_reader

logger = logging.getLogger(__name__)

CPU_SECONDS = 120  # the largest workbook takes about a third of this


class _UploadKind(NamedTuple):
    noun: str
    function: Callable[..., Iterator[Any]]  # its module has the launcher's `prepare`
    brief_seconds: float
    memory_mib: int
    memory_limit: str


_TABLES = _UploadKind(
    "table",
    table_reader.read_files,
    0.3,
    table_reader.MEMORY_MIB,
    f"{table_reader.MEMORY_MIB} MiB of memory: send it in parts, or as CSV",
)
_PICTURES = _UploadKind(
    "image",
    picture_reader.decode,
    3,
    picture_reader.MEMORY_MIB,
    f"{picture_reader.MEMORY_MIB} MiB of memory: send it as a JPEG, or smaller",
)

_pools = WeakValueDictionary[_UploadKind, Pool]()  # each ends with the last model that uses it


class UploadReader:
    """For one model's uploads."""

    def __init__(self, model_input: TableInput | ImageInput) -> None:
        self.kind = kind = _TABLES if isinstance(model_input, TableInput) else _PICTURES
        self.pool = _pools.setdefault(kind, Pool(f"{kind.function.__module__}:prepare"))
        self.pickled_input = pickle.dumps(model_input)
        if kind is _PICTURES:  # a model of tables may never be sent more than JSON and CSV
            self.pool.start()
            keep_freed_blocks(8 << 20)  # or each picture's buffers would be faulted in afresh


class UploadJob:
    """The values that a reader makes of one upload. An error, a cancellation or `close` ends it."""

    def __init__(self, reader: UploadReader, call: Call, tiers: Tiers, *arguments: Any) -> None:
        self._kind, self._pool, self._call, self._tiers = reader.kind, reader.pool, call, tiers
        self._arguments = reader.pickled_input, *arguments
        self._job: Job | None = None
        self._held = contextlib.ExitStack()  # the job and its slot
        self._is_long, self._values_given, self._resumptions = False, 0, 0

    async def next(self) -> Any:
        """Raises InputError if the upload cannot be read, or not within the limits."""
        try:
            while True:
                job = self._job or await self._begin()
                try:
                    value = await job.next()
                    break
                except picture_reader.LargePicture:
                    self._is_long = True
                except ChildEnded as ending:
                    self._judge(ending)
                except JobError as error:
                    raise self._failure(error) from None
                self.close()
        except BaseException:
            self.close()
            raise
        self._values_given, self._resumptions = self._values_given + 1, 0
        if job.is_done:
            self.close()
        return value

    def close(self) -> None:
        self._job = None
        self._held.close()

    async def _begin(self) -> Job:
        kind, is_long = self._kind, self._is_long
        slots = self._tiers.long if is_long else self._tiers.brief
        await slots.take(self._call.caller)
        self._held.callback(slots.release, self._call.caller)
        seconds = CPU_SECONDS if is_long else kind.brief_seconds
        arguments = (*self._arguments, is_long) if kind is _PICTURES else self._arguments
        order = Order(
            kind.function, arguments, kind.memory_mib, seconds, is_long, self._values_given
        )
        self._job = Job(self._pool, order)
        self._held.callback(self._job.close)
        return self._job

    def _judge(self, ending: ChildEnded) -> None:
        """Raises unless the work is to be taken up again."""
        subject = f"reading the {self._kind.noun}"
        if ending.status not in (limits.OUT_OF_TIME, limits.OUT_OF_MEMORY, limits.CRASHED):
            self._resumptions += 1
            if self._resumptions > limits.MOST_RESUMPTIONS:
                raise self._failure(ending)
        elif not self._is_long:
            self._is_long = True
        elif ending.status == limits.CRASHED:
            raise InputError(f"{subject} crashes its library: it is damaged")
        else:
            is_late = ending.status == limits.OUT_OF_TIME
            limit = f"{CPU_SECONDS} s of CPU time" if is_late else self._kind.memory_limit
            raise InputTooLargeError(f"{subject} takes more than the limit of {limit}")

    def _failure(self, cause: Exception) -> Internal:
        logger.error("The reader of call %s failed: %s", self._call.id, cause)
        return Internal(f"the reader failed; the log has the cause, under {self._call.id}")
