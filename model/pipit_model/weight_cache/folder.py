"""The cache's folder: private files of a bounded total size, which several processes may share."""

import contextlib
import errno
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO, NamedTuple

import xxhash

WEIGHTS_SUFFIX, HASH_SUFFIX, _PARTIAL_SUFFIX = ".weights", ".sha256", ".partial"
# The user may name a folder that holds other files too, and those are never touched.
_ENTRY_NAME = re.compile(r"[0-9a-f]{32}\.(weights|sha256|\w+\.partial)")
_DEFAULT_GIB = "16"
_ABANDONED_SECONDS = 600  # after which the writer of a partial file is taken to have died

Stamp = tuple[str, int, int, int, int]


class Entry(NamedTuple):
    path: Path
    size: int
    last_used: float  # Unix time


def location() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "pipit")
    try:
        return Path(os.environ.get("PIPIT_CACHE_DIR") or usual).expanduser()
    except RuntimeError:
        raise OSError(errno.ENOENT, "this user has no home folder: set PIPIT_CACHE_DIR") from None


def capacity() -> int:
    """In bytes."""
    gib = os.environ.get("PIPIT_CACHE_GIB") or _DEFAULT_GIB
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", gib):
        raise OSError(errno.EINVAL, f"PIPIT_CACHE_GIB must be a number, but is {gib!r}")
    return int(float(gib) * 2**30)


def digest(*values: object) -> str:
    """A name for values whose `repr` says all about them."""
    return xxhash.xxh3_128_hexdigest(ascii(values).encode())


def stamp(path: Path) -> Stamp:
    """What changes whenever a file does. No program can set the last of these times back."""
    status = path.stat()
    return str(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def entries() -> list[Entry]:
    """From the least recently used to the most."""
    found = []
    for path in location().glob("*"):
        if _ENTRY_NAME.fullmatch(path.name):
            with contextlib.suppress(FileNotFoundError):  # another process has just removed it
                status = path.lstat()
                found.append(Entry(path, status.st_size, status.st_mtime))
    return sorted(found, key=lambda entry: entry.last_used)


def open_entry(name: str) -> BinaryIO:
    """Opens an entry for reading, if this user wrote it."""
    descriptor = os.open(location() / name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    if os.fstat(descriptor).st_uid != os.geteuid():
        os.close(descriptor)
        raise PermissionError(errno.EACCES, "it belongs to another user")
    return os.fdopen(descriptor, "rb")


def mark_used(name: str) -> None:
    with contextlib.suppress(OSError):  # a read-only cache serves all the same
        os.utime(location() / name)


def write_entry(name: str, pieces: Iterable[bytes | memoryview]) -> None:
    """Writes an entry whole or not at all, in the place of any other of that name."""
    folder, pieces = location(), list(pieces)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    _make_room(folder / name, sum(map(len, pieces)))
    descriptor, partial = tempfile.mkstemp(_PARTIAL_SUFFIX, f"{Path(name).stem}.", folder)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.writelines(pieces)
        Path(partial).replace(folder / name)
    finally:
        Path(partial).unlink(missing_ok=True)
    _evict(capacity())  # another process may have written an entry meanwhile


def remembered(file: Stamp, hash_file: Callable[[], str]) -> str:
    """The hash that `hash_file` gave for this stamp in any earlier process, or else gives now."""
    name = digest(file[0]) + HASH_SUFFIX
    with contextlib.suppress(OSError, ValueError), open_entry(name) as entry:
        known, seal = entry.read(256).decode().split()
        if seal == digest(file, known):
            mark_used(name)
            return known
    known = hash_file()
    with contextlib.suppress(OSError):
        write_entry(name, [f"{known} {digest(file, known)}".encode()])
    return known


def _make_room(path: Path, size: int) -> None:
    if size > capacity():
        raise OSError(errno.EFBIG, "it would be larger than PIPIT_CACHE_GIB allows")
    path.unlink(missing_ok=True)
    _evict(capacity() - size)
    if 2 * size > shutil.disk_usage(path.parent).free:
        raise OSError(errno.ENOSPC, "it would take over half of the disk's free space")


def _evict(allowed_bytes: int) -> None:
    """Removes the least recently used entries until the rest fit, and any abandoned files."""
    kept_bytes = 0
    for entry in reversed(entries()):
        is_old = time.time() - entry.last_used > _ABANDONED_SECONDS
        is_abandoned = is_old and entry.path.suffix == _PARTIAL_SUFFIX
        kept_bytes += 0 if is_abandoned else entry.size
        if is_abandoned or kept_bytes > allowed_bytes:
            entry.path.unlink(missing_ok=True)
