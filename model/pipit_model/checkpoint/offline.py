"""The hub's cache by itself, for work that must never cause a download."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

MAY_DOWNLOAD = ContextVar("may_download", default=True)


@contextlib.contextmanager
def without_downloads() -> Iterator[None]:
    """Inside this, the hub is never asked and no commit is pinned."""
    token = MAY_DOWNLOAD.set(False)
    try:
        yield
    finally:
        MAY_DOWNLOAD.reset(token)


def cached_repos() -> list[str]:
    """The ids of the models of which the cache has anything."""
    return sorted("/".join(folder.name.split("--")[1:]) for folder in hub_cache().glob("models--*"))


def cache_stamp() -> object:
    """Differs once a download has added a file."""
    stamps = {}
    for folder in (*hub_cache().glob("models--*/*"), *hub_cache().glob("models--*/snapshots/*")):
        with contextlib.suppress(OSError):
            stamps[folder] = folder.stat().st_mtime_ns
    return stamps


def hub_cache() -> Path:
    from huggingface_hub import constants  # late, since it reads the environment as it is imported

    return Path(constants.HF_HUB_CACHE)
