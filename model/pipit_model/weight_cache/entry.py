"""The file that holds one model's packed matrices.

It has three lines and then the arrays' bytes. The first line is a title, for `pipit cache`. The
third describes the matrices and holds checksums of the bytes. The second is a digest of the third
and of the key, so it differs both when the file is out of date and when the third is damaged.
"""

import base64
import io
import json
import math
import os
import pickle
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import is_dataclass
from itertools import accumulate
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import xxhash

from pipit_model.kernels.arrays import HostArray
from pipit_model.kernels.cpu.memory import Slabs
from pipit_model.weight_cache.folder import digest

_PIECE_BYTES = 4 << 20  # small enough to be checked while it is still in the processor's cache
_LINE_BYTES = 64 << 20
_ALIGNMENT, _PAGE_BYTES = 64, 4096


class UnusableEntry(Exception):
    """The file is out of date or damaged."""


class Contents(NamedTuple):
    """Dataclasses and named tuples, as pickles that refer to arrays by number."""

    pickles: list[bytes]
    arrays: list[HostArray]

    def add(self, packed: object) -> None:
        pickled, arrays = io.BytesIO(), self.arrays

        class Pickler(pickle.Pickler):
            def persistent_id(self, value: Any) -> int | None:
                if not isinstance(value, np.ndarray):
                    return None
                arrays.append(value)
                return len(arrays) - 1

        Pickler(pickled).dump(packed)
        self.pickles.append(pickled.getvalue())

    def rebuild(self, number: int) -> Any:
        return _Unpickler(self.pickles[number], self.arrays).load()


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, arrays: list[HostArray]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._arrays = arrays

    def find_class(self, module: str, name: str) -> Any:
        """Only plain data, so that a file cannot name code to run."""
        if module.startswith("pipit_model."):
            found = super().find_class(module, name)
            if is_dataclass(found) or hasattr(found, "_fields"):
                return found
        raise pickle.UnpicklingError(f"{module}.{name} is neither a dataclass nor a named tuple")

    def persistent_load(self, number: int) -> HostArray:
        return self._arrays[number]


def to_pieces(title: str, key: str, contents: Contents) -> list[bytes | memoryview]:
    pieces = list(_pieces(contents.arrays))
    header = {
        "pickles": [base64.b64encode(pickled).decode() for pickled in contents.pickles],
        "arrays": [(a.dtype.name, a.shape) for a in contents.arrays],
        "checksums": list(map(xxhash.xxh3_64_intdigest, pieces)),
    }
    line = json.dumps(header).encode() + b"\n"
    return [f"{title}\n{digest(key, line)}\n".encode(), line, *pieces]


def read(file: BinaryIO, key: str, threads: int) -> Contents:
    """The arrays are copied and not mapped, so that they lie in huge pages and cannot change."""
    _, seal, line = (file.readline(_LINE_BYTES) for _ in range(3))
    if seal != f"{digest(key, line)}\n".encode():
        raise UnusableEntry("the weights or Pipit have changed since it was written")
    header = json.loads(line)
    arrays = _allocate([(np.dtype(dtype), shape) for dtype, shape in header["arrays"]])
    pieces = list(_pieces(arrays))
    offsets = accumulate(map(len, pieces), initial=file.tell())

    def read_piece(piece: memoryview, offset: int) -> int:
        os.preadv(file.fileno(), [piece], offset)
        return xxhash.xxh3_64_intdigest(piece)

    with ThreadPoolExecutor(threads) as pool:
        if list(pool.map(read_piece, pieces, offsets)) != header["checksums"]:
            raise UnusableEntry("it is damaged")
    return Contents(list(map(base64.b64decode, header["pickles"])), arrays)


def _allocate(kinds: list[tuple[np.dtype[Any], list[int]]]) -> list[HostArray]:
    """In one block of memory, where each large array starts a page, as it does when packed."""
    spans, end = [], 0
    for dtype, shape in kinds:
        size = math.prod(shape) * dtype.itemsize
        start = end + -end % (_PAGE_BYTES if size >= _PAGE_BYTES else _ALIGNMENT)
        spans.append(slice(start, end := start + size))
    memory = Slabs().empty(end, dtype=np.uint8)
    return [
        memory[s].view(dtype).reshape(shape) for s, (dtype, shape) in zip(spans, kinds, strict=True)
    ]


def _pieces(arrays: list[HostArray]) -> Iterator[memoryview]:
    for array in arrays:
        data = array.ravel().view(np.uint8).data
        yield from (data[at : at + _PIECE_BYTES] for at in range(0, len(data), _PIECE_BYTES))
