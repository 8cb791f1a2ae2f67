"""The tensors of the Open Inference Protocol (KServe v2), which its REST and gRPC forms share."""

import math
import reprlib
import struct
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipit_model.classifiers.table_input import TableInput
from pipit_model.classifiers.tables import NumberColumn
from pipit_server.errors import InvalidRequest, ModelNotFound, TooLarge
from pipit_server.piecewise.long_lists import VALUES_AT_ONCE, LongList, piecewise
from pipit_server.service.admission.call import Call
from pipit_server.service.classify.inputs import (
    MAX_IMAGES,
    MAX_ROWS,
    ClassifyOptions,
    Images,
    Inputs,
    Pixels,
    Rows,
    check_count,
)
from pipit_server.service.classify.served import ServedClassifier
from pipit_server.service.service import Service

Array = NDArray[Any]  # BYTES is an array of objects

DATATYPES = {
    "BOOL": "?",
    **{f"UINT{bits}": f"<u{bits // 8}" for bits in (8, 16, 32, 64)},
    **{f"INT{bits}": f"<i{bits // 8}" for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
    "BYTES": "O",
}
_OUTPUTS = {"label": "BYTES", "index": "INT64", "scores": "FP32", "logits": "FP32"}
_ALL_OUTPUTS = _OUTPUTS | {"warnings": "BYTES"}
_LENGTH = struct.Struct("<I")  # before each element of a raw BYTES tensor
_NOT_IMPLEMENTED = ("classification", "shared_memory_region")

MAX_TENSORS = 50_000
MAX_BYTES_ELEMENTS = 2_000_000  # each is an object


class Tensor(NamedTuple):
    name: str
    datatype: str
    shape: Sequence[int]
    data: memoryview | Sequence[Any]  # the raw little-endian bytes, or the elements, flat or nested


def server_metadata(service: Service) -> dict[str, Any]:
    return {"name": "pipit", "version": service.version, "extensions": ["binary_tensor_data"]}


def find_model(service: Service, call: Call, name: str, version: str) -> ServedClassifier:
    model = service.catalogue.choose(call, ServedClassifier, name)
    if version not in ("", "1", model.version):  # Triton's clients often assume version 1
        raise ModelNotFound(f"{model.name} has only the version {model.version}")
    return model


def model_metadata(model: ServedClassifier) -> dict[str, Any]:
    source, checkpoint = model.checkpoint.input, model.checkpoint
    if isinstance(source, TableInput):
        numeric = all(isinstance(column, NumberColumn) for column in source.columns)
        takes = ("features", "FP32" if numeric else "BYTES", [-1, len(source.names)])
    else:
        takes = ("images", "BYTES", [-1])
    widths = {"scores": [len(checkpoint.labels)], "logits": [checkpoint.outputs]}
    gives = [(name, kind, [-1, *widths.get(name, [])]) for name, kind in _OUTPUTS.items()]
    inputs, outputs = (
        [{"name": name, "datatype": kind, "shape": shape} for name, kind, shape in tensors]
        for tensors in ([takes], gives)
    )
    fields = {
        "name": model.name,
        "versions": [model.version],
        "platform": f"pipit_{checkpoint.kind}",
    }
    return fields | {"inputs": inputs, "outputs": outputs}


def refuse_extensions(parameters: Mapping[str, Any]) -> None:
    for name in _NOT_IMPLEMENTED:
        if name in parameters:
            raise InvalidRequest(f"Pipit does not implement the parameter `{name}`", name)


def read_inputs(model: ServedClassifier, tensors: Sequence[Tensor]) -> Inputs:
    for name, datatype, shape, _ in tensors:
        if datatype not in DATATYPES:
            raise InvalidRequest(f"`{name}` is {datatype:.20}; Pipit reads {', '.join(DATATYPES)}")
        if len(shape) > 8 or min(shape, default=1) < 1:
            raise InvalidRequest(f"`{name}` has the shape {reprlib.repr(list(shape[:9]))}")
    if sum(math.prod(t.shape) for t in tensors if t.datatype == "BYTES") > MAX_BYTES_ELEMENTS:
        raise TooLarge(f"the inputs have more than the limit of {MAX_BYTES_ELEMENTS:,} BYTES")
    for name, count in Counter(tensor.name for tensor in tensors).most_common(1):
        if count > 1:
            raise InvalidRequest(f"several inputs are named {name!r:.60}")
    if isinstance(source := model.checkpoint.input, TableInput) and tensors:
        shape = tensors[0].shape
        width = _row_width(shape, len(source.names)) if len(tensors) == 1 else 1
        check_count(math.prod(shape) // width, MAX_ROWS, "rows")
    return _inputs(model, {tensor.name: _read_tensor(*tensor) for tensor in tensors})


def raw_bytes(datatype: str, values: Array) -> bytes:
    if datatype != "BYTES":
        return values.astype(DATATYPES[datatype], copy=False).tobytes()
    return b"".join(_LENGTH.pack(len(data)) + data for data in map(str.encode, values.flat))


async def infer(
    call: Call,
    model: ServedClassifier,
    inputs: Inputs,
    wanted: Iterable[str],
) -> list[tuple[str, str, Array]]:
    """The name, datatype and values of each wanted output, or of all if none is named.

    Unless it is named, `warnings` is given only where an item has one.
    """
    asked = list(dict.fromkeys(wanted))
    names = asked or list(_OUTPUTS)
    if unknown := [name for name in names if name not in _ALL_OUTPUTS]:
        raise InvalidRequest(
            f"no output is named {unknown[0]!r:.60}; there are {', '.join(_ALL_OUTPUTS)}"
        )
    kept = {"index" if name in ("label", "warnings") else name for name in names}
    result = await model.classify(call, inputs, ClassifyOptions.parse({}), kept)
    values, warnings = result.outputs, result.warnings
    if warnings and not asked:
        names.append("warnings")
    if "label" in names:
        values["label"] = np.array(model.checkpoint.labels, object)[values["index"]]
    if "warnings" in names:
        texts = ("; ".join(warnings.get(item, ())) for item in range(len(values["index"])))
        values["warnings"] = await call.run(len(values["index"]), np.fromiter, texts, object)
    return [(name, _ALL_OUTPUTS[name], values[name]) for name in names]


def _read_tensor(
    name: str, datatype: str, shape: Sequence[int], data: memoryview | Sequence[Any]
) -> Array:
    size = math.prod(shape)
    try:
        if isinstance(data, memoryview) and datatype != "BYTES":
            flat = np.frombuffer(data, DATATYPES[datatype])
        else:
            flat = _gather(_elements(datatype, data), size)
    except (ValueError, OverflowError, struct.error) as error:
        raise InvalidRequest(f"`{name}` does not hold {datatype} data: {error}") from None
    if flat.size != size:
        raise InvalidRequest(f"`{name}` has {flat.size} elements, but the shape {list(shape)}")
    return flat.reshape(shape)


def _gather(pieces: Iterable[Array], size: int) -> Array:
    """It stops well past `size`, so that a small excess can still be counted for the message."""
    gathered, count = [], 0
    for piece in pieces:
        gathered.append(piece)
        if (count := count + len(piece)) > size + 100_000:
            raise ValueError(f"it has far more than the {size:,} elements of its shape")
    return np.concatenate(gathered) if gathered else np.array([])


def _elements(datatype: str, data: memoryview | Sequence[Any]) -> Iterator[Array]:
    """In flat pieces."""
    if isinstance(data, memoryview):
        strings = _raw_strings(data)
        while piece := list(islice(strings, VALUES_AT_ONCE)):
            yield np.array(piece, object)
    elif isinstance(data, LongList):
        for piece in data.pieces():
            is_nested = len(piece) == 1 and isinstance(piece[0], LongList)
            yield from _elements(datatype, piece[0] if is_nested else piece)
    else:
        objects = np.array(data, object).reshape(-1)
        yield _strings(objects) if datatype == "BYTES" else _numbers(objects.tolist())


def _raw_strings(data: memoryview) -> Iterator[bytes]:
    at = 0
    while at < len(data):
        start = at + _LENGTH.size
        at = start + _LENGTH.unpack_from(data, at)[0]
        if at > len(data):
            raise ValueError("its last element is cut short")
        yield bytes(data[start:at])


def _strings(objects: Array) -> Array:
    if {*map(type, objects)} & {list, dict}:
        raise ValueError("an element is a list or an object")
    return objects


def _numbers(elements: list[Any]) -> Array:
    """Types come first, since beside one long string numpy would make each element as long."""
    values = np.array(elements if {*map(type, elements)} <= {int, float, bool} else [None])
    if values.dtype.kind not in "biuf":
        raise ValueError("an element is not a number")
    # Short integers are the only numbers whose text is far smaller than eight bytes. Beside
    # floats, which are float64, they are widened again.
    is_short = values.dtype.kind == "i" and -(2**15) <= values.min() <= values.max() < 2**15
    return values.astype(np.int16) if is_short else values


def _inputs(model: ServedClassifier, tensors: Mapping[str, Array]) -> Inputs:
    source = model.checkpoint.input
    if isinstance(source, TableInput):
        return Rows(_rows(tensors, len(source.names)))
    if len(tensors) != 1:
        raise InvalidRequest(f"{model.name} takes one input, but got {len(tensors)}")
    [values] = tensors.values()
    if values.dtype != object:
        return Pixels(values)
    check_count(values.size, MAX_IMAGES, "images")
    if not all(isinstance(file, bytes | str) for file in values.flat):
        raise InvalidRequest("each element must be a picture's file, in base64 if sent as JSON")
    return Images(values.reshape(-1).tolist())


def _rows(tensors: Mapping[str, Array], columns: int) -> Sequence[Any]:
    """One tensor [N, columns], or a tensor [N] named after each column."""
    if len(tensors) == 1:
        [values] = tensors.values()
        values = values.reshape(-1, _row_width(values.shape, columns))
        if values.shape[1] != columns:
            return piecewise(values, list)  # to be refused as they are
        if values.dtype != object:
            return piecewise(values, np.ndarray.tolist, weight=columns // 16 + 1)
        return piecewise(values, lambda part: list(map(_cells, part)), weight=columns // 16 + 1)
    if len(sizes := {values.size for values in tensors.values()}) != 1:
        raise InvalidRequest("send one input, or one for each column, all of one length")

    def named(rows: range) -> list[Any]:
        by_column = (_cells(x.reshape(-1)[rows.start : rows.stop]) for x in tensors.values())
        return [dict(zip(tensors, row, strict=True)) for row in zip(*by_column, strict=True)]

    return piecewise(range(sizes.pop()), named, weight=len(tensors) // 16 + 1)


def _row_width(shape: Sequence[int], columns: int) -> int:
    return shape[-1] if columns > 1 and shape else 1


def _cells(values: Array) -> list[Any]:
    return [cell.decode(errors="replace") if isinstance(cell, bytes) else cell for cell in values]
