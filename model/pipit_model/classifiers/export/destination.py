"""Writes a classifier's folder whole or not at all."""

import os
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from pipit_model.checkpoint.labels import PROVENANCE_KEY, peek_config
from pipit_model.checkpoint.source import CONFIG_FILE
from pipit_model.checkpoint.tensors import WEIGHTS_FILE
from pipit_model.classifiers.errors import ExportError
from pipit_model.classifiers.folders.folder_format import FORMAT


def check_destination(folder: Path, overwrite: bool) -> None:
    """Only an empty folder is taken over; or, on request, one that is just a Pipit classifier."""
    if not folder.exists():
        parent = next(path for path in folder.absolute().parents if path.exists())
        if not parent.is_dir() or not os.access(parent, os.W_OK):
            raise ExportError(f"cannot write {folder}: {parent} is not a writable folder")
        return
    if not folder.is_dir():
        raise ExportError(f"{folder} already exists, and is a file")
    if folder.samefile(Path.cwd()):
        raise ExportError(f"{folder} is the current folder: name a new one inside it")
    if not any(folder.iterdir()):
        return
    if not overwrite:
        raise ExportError(f"{folder} already exists: choose another name, or ask to overwrite it")
    ours = _files_written(folder)
    if any(path.relative_to(folder).as_posix() not in ours for path in folder.rglob("*")):
        raise ExportError(f"{folder} holds files that Pipit did not write, so it is not replaced")


@contextmanager
def staged_folder(folder: Path, overwrite: bool) -> Iterator[Path]:
    """An empty folder, which becomes `folder` if the block ends without an error."""
    signals: list[int] = []  # which end the process only after the clean-up
    try:
        check_destination(folder, overwrite)
        target = folder.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        with (
            on_termination(signals.append),
            tempfile.TemporaryDirectory(prefix=".pipit-", dir=target.parent) as scratch,
        ):
            new, old = Path(scratch, "new"), Path(scratch, "old")
            new.mkdir()
            yield new
            for path in filter(Path.is_file, new.rglob("*")):
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            check_destination(folder, overwrite)
            try:
                if overwrite and target.exists():
                    target.rename(old)
                new.rename(target)  # fails if somebody has filled the folder meanwhile
            except BaseException:
                if old.exists() and not target.exists():
                    old.rename(target)
                raise
    except OSError as error:
        raise ExportError(f"cannot write {folder}: {error.strerror}") from None
    finally:
        if signals:
            signal.raise_signal(signals[0])


@contextmanager
def on_termination(handle: Callable[[int], object]) -> Iterator[None]:
    """Inside this, a signal that would end the process with no clean-up goes to `handle`."""
    may_handle = threading.current_thread() is threading.main_thread()
    with ExitStack() as handlers:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if may_handle and signal.getsignal(number) is signal.SIG_DFL:
                signal.signal(number, lambda sent, _: handle(sent))
                handlers.callback(signal.signal, number, signal.SIG_DFL)
        yield


def _files_written(folder: Path) -> list[object]:
    config = peek_config(folder)
    if config.get("format") == FORMAT:
        return [CONFIG_FILE, WEIGHTS_FILE]
    provenance = config.get(PROVENANCE_KEY)
    listed = provenance.get("files") if isinstance(provenance, dict) else None
    return listed if isinstance(listed, list) else []
