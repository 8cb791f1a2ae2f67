"""The safetensors files of a folder: which tensors they hold, and their values on demand."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

import ml_dtypes
import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open

from pipit_model.checkpoint.config import Config, read_bytes
from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.checkpoint.other_formats import pickle_error, refuse_other_formats
from pipit_model.kernels.arrays import HostArray
from pipit_model.weight_cache import folder as cache_folder

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_FLOAT_TYPES = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
_OTHER_NAMES = {
    r"^(embed_out|language_model\.lm_head)\.": "lm_head.",
    r"^(model\.language_model|language_model\.model)\.": "model.",
}
# What a language model may be saved with, and text never passes through: encoders for pictures
# and sound, and layers that guess further tokens.
NOT_FOR_TEXT = re.compile(
    r"^(model\.)?(visual|(vision|audio)_tower|multi_modal_projector|embed_(vision|audio)|mtp)\."
)
_TORCH_SAVE_START = b"PK\x03\x04"  # a zip file's. As a header's length, it would be 67 MB.
_READ_BYTES = 1 << 20
SLOW_TO_HASH_BYTES = 64 << 20

_known_hashes: dict[cache_folder.Stamp, str] = {}


@dataclass(frozen=True)
class StoredTensor:
    name: str
    path: Path
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]

    def read(self) -> HostArray:
        """It is mapped anew each time, so that it leaves memory once it is packed."""
        span = _spans(cache_folder.stamp(self.path))[self.name]
        mapped = np.memmap(str(self.path), np.uint8, "c", span.start, len(span))
        return np.ndarray(self.shape, _FLOAT_TYPES[self.dtype], mapped)

    def holds_same_values(self, other: "StoredTensor") -> bool:
        return self.dtype == other.dtype and self.digest() == other.digest()

    def digest(self) -> bytes:
        span, digest = _spans(cache_folder.stamp(self.path))[self.name], xxhash.xxh3_128()
        with self.path.open("rb") as file:
            file.seek(span.start)
            for at in span[::_READ_BYTES]:
                digest.update(file.read(min(_READ_BYTES, span.stop - at)))
        return digest.digest()


@lru_cache(maxsize=8)
def _spans(stamp: cache_folder.Stamp) -> dict[str, range]:
    """Where each tensor's bytes lie in a file. safetensors' own reader would copy them."""
    with Path(stamp[0]).open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    header.pop("__metadata__", None)
    offsets = {name: entry["data_offsets"] for name, entry in header.items()}
    return {name: range(start + first, start + end) for name, (first, end) in offsets.items()}


@dataclass(frozen=True)
class TensorIndex:
    folder: Path
    tensors: Mapping[str, StoredTensor]

    @classmethod
    def read(cls, folder: Path) -> "TensorIndex":
        tensors: dict[str, StoredTensor] = {}
        for path in weight_files(folder):
            tensors |= {usual_name(name): stored for name, stored in read_header(path).items()}
        return cls(folder, tensors)

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def require(self, name: str, *shape: int) -> StoredTensor:
        """The floating-point tensor of this name and shape."""
        tensor = self.tensors.get(name)
        if tensor is None:
            raise CheckpointError(f"the weights in {self.folder} lack the tensor `{name}`")
        if tensor.shape != shape:
            raise CheckpointError(
                f"{tensor.path}: `{name}` has shape {list(tensor.shape)}, "
                f"but config.json implies {list(shape)}"
            )
        if tensor.dtype not in _FLOAT_TYPES:
            raise CheckpointError(
                f"{tensor.path}: `{name}` is {tensor.dtype}; Pipit reads {', '.join(_FLOAT_TYPES)}"
            )
        return tensor


def usual_name(name: str) -> str:
    """A tensor's name without GPT-NeoX's word for the head, or a multimodal model's nesting."""
    for pattern, usual in _OTHER_NAMES.items():
        name = re.sub(pattern, usual, name)
    return name


def weight_files(folder: Path) -> list[Path]:
    """The one weights file, or the shards that the index names. Stray files are left alone."""
    if (folder / WEIGHTS_FILE).exists():
        return [folder / WEIGHTS_FILE]
    if (folder / INDEX_FILE).exists():
        index = Config.read(folder / INDEX_FILE)
        names = list(index.section("weight_map").values.values())
        if not names or not all(is_file_name(name) for name in names):
            raise index.error("weight_map", "a map from tensor names to files in this folder")
        return [folder / name for name in sorted(set(names))]
    refuse_other_formats(*sorted(folder.iterdir()))
    others = sorted(path.name for path in folder.glob("*.safetensors"))
    advice = f": if {others[0]} holds all the weights, rename it to the first" if others else ""
    raise CheckpointError(f"{folder} has neither {WEIGHTS_FILE} nor {INDEX_FILE}{advice}")


def read_header(path: Path) -> dict[str, StoredTensor]:
    if read_bytes(path, 64).startswith(_TORCH_SAVE_START):
        raise pickle_error(path)
    try:
        with safe_open(path, "numpy") as file:
            parts = {name: file.get_slice(name) for name in list(file.keys())}
            return {
                name: StoredTensor(name, path, part.get_dtype(), tuple(part.get_shape()))
                for name, part in parts.items()
            }
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{path} is damaged or cut short: {error}") from None


def fingerprint(paths: Iterable[Path], *, remembers: bool = False) -> str:
    """A short name for the contents of these files, wherever they lie.

    If it `remembers`, the hashes of large files are kept beside the packed weights.
    """
    hashes = (_sha256(path, remembers) for path in paths)
    return hashlib.sha256("".join(hashes).encode()).hexdigest()[:16]


def _sha256(path: Path, remembers: bool) -> str:
    # Follow one link only: the hub's blob may be a link too, into a store with other names.
    target = path.readlink() if path.is_symlink() else path
    if target.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", target.name):
        return target.name  # the hub's cache names a large file by this very hash
    if path.stat().st_size < SLOW_TO_HASH_BYTES:
        return _hash_file(path)
    stamp = cache_folder.stamp(path)
    if stamp not in _known_hashes:  # so that each adapter need not read its base again
        hash_file = partial(_hash_file, path)
        _known_hashes[stamp] = (
            cache_folder.remembered(stamp, hash_file) if remembers else hash_file()
        )
    return _known_hashes[stamp]


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_file_name(name: object) -> bool:
    return isinstance(name, str) and name.isprintable() and Path(name).name == name


class AnyTensors(TensorIndex):
    """Stands in for weights that are not downloaded yet, and has whatever the config implies."""

    # Real weights would bound what a config can make us build. These are far beyond any model.
    _MOST_TENSORS, _LONGEST_AXIS = 2**16, 2**22

    def __init__(self, config: Config) -> None:
        super().__init__(config.path.parent, {})
        self._config, self._budget = config, iter(range(self._MOST_TENSORS))

    def require(self, name: str, *shape: int) -> StoredTensor:
        if next(self._budget, None) is None or max(shape) > self._LONGEST_AXIS:
            raise CheckpointError(f"{self._config.path} describes too large a model")
        return StoredTensor(name, self.folder, "F32", shape)
