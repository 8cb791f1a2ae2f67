"""Lists the files below a folder."""

from collections import deque
from pathlib import Path

_SYSTEM_NAMES = ("__MACOSX", "Thumbs.db", "desktop.ini", "lost+found")


def files_below(folder: Path) -> list[Path]:
    """In order, without the hidden ones. Links are followed, and no folder is listed twice."""
    files, listed = [], set[Path]()
    waiting = deque([folder])
    above = folder.resolve().parents
    while waiting:
        current = waiting.popleft()
        if (real := current.resolve()) in listed or real in above:
            continue
        listed.add(real)
        for path in visible_entries(current):
            if not path.is_dir():
                files.append(path)
            elif not path.is_symlink():
                waiting.appendleft(path)
            elif path.resolve() not in real.parents:  # or the link is a loop
                waiting.append(path)  # last, so that a folder goes by its own name if it has one
    return sorted(files)


def visible_entries(folder: Path) -> list[Path]:
    entries = (path for path in folder.iterdir() if not path.name.startswith("."))
    return sorted(path for path in entries if path.name not in _SYSTEM_NAMES)
