"""The file that holds one model's packed matrices.

It has three lines and then the arrays' bytes. The first line is a title, for `pipit cache`. The
third describes the matrices and holds checksums of the bytes. The second is a digest of the third
and of the key, so it differs both when the file is out of date and when the third is damaged.
"""

import base64
import io
import json
import os
import pickle
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import is_dataclass
from itertools import accumulate
from typing import Any, BinaryIO

import numpy as np
import xxhash

from pipit_model.kernels.arrays import HostArray
from pipit_model.kernels.cpu.memory import Slabs
from pipit_model.weight_cache.folder import digest

_PIECE_BYTES = 4 << 20  # small enough to be checked while it is still in the processor's cache
_LINE_BYTES = 64 << 20

_ArrayKind = tuple[str, tuple[int, ...]]  # the name of its dtype, and its shape


class _Pickler(pickle.Pickler):
    """Writes only each array's type and shape, and collects the arrays."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self.arrays: list[HostArray] = []

    def persistent_id(self, value: Any) -> _ArrayKind | None:
        if not isinstance(value, np.ndarray):
            return None
        self.arrays.append(value)
        return value.dtype.name, value.shape


class _Unpickler(pickle.Unpickler):
    """Allocates the arrays as packing does, and collects them to be filled."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self.arrays: list[HostArray] = []
        self._memory = Slabs()

    def find_class(self, module: str, name: str) -> Any:
        """Only plain data, so that a file cannot name code to run."""
        if module.startswith("pipit_model."):
            found = super().find_class(module, name)
            if is_dataclass(found) or hasattr(found, "_fields"):
                return found
        raise pickle.UnpicklingError(f"{module}.{name} is neither a dataclass nor a named tuple")

    def persistent_load(self, kind: _ArrayKind) -> HostArray:
        dtype, shape = kind
        self.arrays.append(self._memory.empty(*shape, dtype=dtype))
        return self.arrays[-1]


def to_pieces(title: str, key: str, matrices: list[Any]) -> list[bytes | memoryview]:
    pickler = _Pickler(pickled := io.BytesIO())
    pickler.dump(matrices)
    pieces = list(_pieces(pickler.arrays))
    header = {
        "pickle": base64.b64encode(pickled.getvalue()).decode(),
        "checksums": list(map(xxhash.xxh3_64_intdigest, pieces)),
    }
    line = json.dumps(header).encode() + b"\n"
    return [f"{title}\n{digest(key, line)}\n".encode(), line, *pieces]


def read(file: BinaryIO, key: str, threads: int) -> list[Any]:
    """The arrays are copied and not mapped, so that they lie in huge pages and cannot change."""
    _, seal, line = (file.readline(_LINE_BYTES) for _ in range(3))
    if seal != f"{digest(key, line)}\n".encode():
        raise OSError("the weights or Pipit have changed since it was written")
    header = json.loads(line)
    unpickler = _Unpickler(io.BytesIO(base64.b64decode(header["pickle"])))
    matrices: list[Any] = unpickler.load()
    pieces = list(_pieces(unpickler.arrays))
    offsets = accumulate(map(len, pieces), initial=file.tell())

    def read_piece(piece: memoryview, offset: int) -> int:
        os.preadv(file.fileno(), [piece], offset)
        return xxhash.xxh3_64_intdigest(piece)

    with ThreadPoolExecutor(threads) as pool:
        if list(pool.map(read_piece, pieces, offsets)) != header["checksums"]:
            raise OSError("it is damaged")
    return matrices


def _pieces(arrays: list[HostArray]) -> Iterator[memoryview]:
    for array in arrays:
        data = array.ravel().view(np.uint8).data
        yield from (data[at : at + _PIECE_BYTES] for at in range(0, len(data), _PIECE_BYTES))
