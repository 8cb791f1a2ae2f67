"""Gives a model its packed matrices: from the cache if they are there, and else by packing them."""

import contextlib
import errno
import json
import logging
import re
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

import pipit_model
from pipit_model.kernels.interface import Kernels
from pipit_model.weight_cache import entry, folder

logger = logging.getLogger(__name__)

# Takes a function that packs a matrix, and returns what that function would.
Packing = Callable[[Callable[[], Any]], Any]

WORTH_KEEPING_SECONDS = 1.0  # of packing


def pack_now(pack: Callable[[], Any]) -> Any:
    """The `Packing` that does without the cache."""
    return pack()


def _code_digest() -> str:
    """Of the files and not of a version number, which an editable install does not change."""
    files = sorted(Path(pipit_model.__file__).parent.rglob("*"))
    code = (path.read_bytes() for path in files if path.suffix in (".py", ".so") and path.is_file())
    return folder.digest(*map(xxhash.xxh3_128_digest, code), np.__version__)


_IMPORTED_CODE = _code_digest()


@contextlib.contextmanager
def cached_packing(
    kernels: Kernels[Any], files: Sequence[Path], model: object, threads: int, *, is_on: bool = True
) -> Iterator[Packing]:
    """Inside this, a model is built from `files` and asks for its matrices in a fixed order.

    The `repr` of `model` must show all else that decides the matrices, such as its spec and layout.
    No trouble with the cache is an error: the matrices are then packed as they would be without it.
    """
    if not is_on or kernels.device.type != "cpu" or not kernels.deterministic:
        yield pack_now  # only the C kernels take long to pack
        return
    # A newer key takes the place of an older one under this name, so retraining leaves no litter.
    name = folder.digest(files, kernels.weights) + folder.WEIGHTS_SUFFIX
    source = _source(files[-1].parent)

    def current_key() -> str:
        if _code_digest() != _IMPORTED_CODE:  # modules that are imported late could be of either
            raise OSError(errno.ESTALE, "Pipit's files have changed since this process started")
        stamps = map(folder.stamp, files)
        return folder.digest(_IMPORTED_CODE, kernels.name, kernels.weights, model, *stamps)

    key = None
    try:
        key = current_key()
        with folder.open_entry(name) as file:
            stored = iter(entry.read(file, key, threads))
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        logger.info("The weight cache of %s is not used: %s", source, error)
    else:
        folder.mark_used(name)
        yield lambda pack: next(stored)
        return

    matrices, start = [], time.monotonic()

    def pack_and_record(pack: Callable[[], Any]) -> Any:
        matrices.append(packed := pack())
        return packed

    yield pack_and_record
    if time.monotonic() - start < WORTH_KEEPING_SECONDS:
        return
    try:
        if key == current_key():  # else a file changed while it was being read
            title = json.dumps([source, kernels.weights.name])
            folder.write_entry(name, entry.to_pieces(title, key, matrices))
    except OSError as error:
        logger.info("The packed weights of %s are not kept for the next start: %s", source, error)


def _source(model_folder: Path) -> str:
    """The model's hub id, or else its folder."""
    hub_id = re.search(r"/models--([^/]+)/snapshots/\w+$", str(model_folder))
    return hub_id[1].replace("--", "/") if hub_id else str(model_folder)
