"""The tensors of the Open Inference Protocol (KServe v2), which its REST and gRPC forms share."""

import math
import reprlib
import struct
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipit_model.classifiers.tables import NumberColumn, TableInput
from pipit_server.service.calls import Call
from pipit_server.service.classify_inputs import (
    MAX_ROWS,
    ClassifyOptions,
    Images,
    Inputs,
    Pixels,
    Rows,
)
from pipit_server.service.errors import InvalidRequest, ModelNotFound, TooLarge
from pipit_server.service.served_classifier import Classified, ServedClassifier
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
_LENGTH = struct.Struct("<I")  # before each element of a raw BYTES tensor
_NOT_IMPLEMENTED = ("classification", "shared_memory_region")


def server_metadata(service: Service) -> dict[str, Any]:
    return {"name": "pipit", "version": service.version, "extensions": ["binary_tensor_data"]}


def find_model(service: Service, call: Call, name: str, version: str) -> ServedClassifier:
    model = service.classifier(call, name)
    if version not in ("", "1", model.version):  # Triton's clients often assume version 1
        raise ModelNotFound(f"{model.name} has only the version {model.version}")
    return model


def model_metadata(model: ServedClassifier) -> dict[str, Any]:
    own, checkpoint = model.checkpoint.input, model.checkpoint
    if isinstance(own, TableInput):
        numeric = all(isinstance(column, NumberColumn) for column in own.columns)
        takes = ("features", "FP32" if numeric else "BYTES", [-1, len(own.names)])
    else:
        takes = ("images", "BYTES", [-1])
    widths = {"scores": [len(checkpoint.labels)], "logits": [checkpoint.outputs]}
    gives = [(name, kind, [-1, *widths.get(name, [])]) for name, kind in _OUTPUTS.items()]
    inputs, outputs = (
        [{"name": name, "datatype": kind, "shape": shape} for name, kind, shape in tensors]
        for tensors in ([takes], gives)
    )
    fields = {"name": model.name, "versions": [model.version], "platform": f"pipit_{model.kind}"}
    return fields | {"inputs": inputs, "outputs": outputs}


def refuse_extensions(parameters: Mapping[str, Any]) -> None:
    for name in _NOT_IMPLEMENTED:
        if name in parameters:
            raise InvalidRequest(f"Pipit does not implement the parameter `{name}`", name)


def read_tensor(name: str, datatype: str, shape: Sequence[int], data: bytes | list[Any]) -> Array:
    """`data` is the raw little-endian bytes, or the elements, flat or nested."""
    if datatype not in DATATYPES:
        raise InvalidRequest(f"`{name}` is {datatype:.20}; Pipit reads {', '.join(DATATYPES)}")
    if len(shape) > 8 or min(shape, default=1) < 1:
        raise InvalidRequest(f"`{name}` has the shape {reprlib.repr(list(shape))}")
    try:
        flat = _from_raw(datatype, data) if isinstance(data, bytes) else _from_list(datatype, data)
    except (ValueError, OverflowError, struct.error) as error:
        raise InvalidRequest(f"`{name}` does not hold {datatype} data: {error}") from None
    if flat.size != math.prod(shape):
        raise InvalidRequest(f"`{name}` has {flat.size} elements, but the shape {list(shape)}")
    return flat.reshape(shape)


def raw_bytes(datatype: str, values: Array) -> bytes:
    if datatype != "BYTES":
        return values.astype(DATATYPES[datatype]).tobytes()
    return b"".join(_LENGTH.pack(len(data)) + data for data in map(str.encode, values.flat))


async def infer(
    service: Service,
    call: Call,
    model: ServedClassifier,
    inputs: Sequence[tuple[str, Array]],
    wanted: Iterable[str],
) -> list[tuple[str, str, Array]]:
    """The name, datatype and values of each wanted output, or of all if none is named."""
    if len(tensors := dict(inputs)) < len(inputs):
        [(repeated, _)] = Counter(name for name, _ in inputs).most_common(1)
        raise InvalidRequest(f"several inputs are named {repeated!r:.60}")
    names = list(dict.fromkeys(wanted)) or list(_OUTPUTS)
    if unknown := [name for name in names if name not in _OUTPUTS]:
        raise InvalidRequest(
            f"no output is named {unknown[0]!r:.60}; there are {', '.join(_OUTPUTS)}"
        )
    options = ClassifyOptions.parse({"model": model.name})
    values = _outputs(await service.classify(call, _inputs(model, tensors), options))
    return [(name, _OUTPUTS[name], values[name]) for name in names]


def _from_raw(datatype: str, data: bytes) -> Array:
    if datatype != "BYTES":
        return np.frombuffer(data, DATATYPES[datatype])
    elements, at = [], 0
    while at < len(data):
        start = at + _LENGTH.size
        at = start + _LENGTH.unpack_from(data, at)[0]
        if at > len(data):
            raise ValueError("its last element is cut short")
        elements.append(data[start:at])
    return np.array(elements, object)


def _from_list(datatype: str, data: list[Any]) -> Array:
    if datatype == "BYTES":
        return np.array(data, object).reshape(-1)
    values = np.array(data).reshape(-1)
    if values.dtype.kind not in "biuf":
        raise ValueError("an element is not a number")
    return values


def _inputs(model: ServedClassifier, tensors: Mapping[str, Array]) -> Inputs:
    own = model.checkpoint.input
    if isinstance(own, TableInput):
        return Rows(_rows(tensors, len(own.names)))
    if len(tensors) != 1:
        raise InvalidRequest(f"{model.name} takes one input, but got {len(tensors)}")
    [values] = tensors.values()
    if values.dtype != object:
        return Pixels(values)
    if not all(isinstance(file, bytes | str) for file in values.flat):
        raise InvalidRequest("each element must be a picture's file, in base64 if sent as JSON")
    return Images(values.reshape(-1).tolist())


def _rows(tensors: Mapping[str, Array], columns: int) -> list[Any]:
    """One tensor [N, columns], or a tensor [N] named after each column."""
    if len(tensors) == 1:
        [values] = tensors.values()
        return _cells(values.reshape(-1, values.shape[-1] if columns > 1 and values.ndim else 1))
    if len({values.size for values in tensors.values()}) != 1:
        raise InvalidRequest("send one input, or one for each column, all of one length")
    by_column = (_cells(values.reshape(-1, 1)) for values in tensors.values())
    rows = zip(*by_column, strict=True)
    return [{name: cell for name, [cell] in zip(tensors, row, strict=True)} for row in rows]


def _cells(values: Array) -> list[Any]:
    if len(values) > MAX_ROWS:
        raise TooLarge(f"the request has {len(values):,} rows; the limit is {MAX_ROWS:,}")
    if values.dtype != object:
        return list(values)
    return [[c.decode(errors="replace") if isinstance(c, bytes) else c for c in r] for r in values]


def _outputs(result: Classified) -> dict[str, Array]:
    return {
        "label": np.array(result.model.checkpoint.labels, object)[result.scores.winners],
        "index": result.scores.winners,
        "scores": result.scores.probabilities.astype(np.float32),
        "logits": result.logits,
    }
