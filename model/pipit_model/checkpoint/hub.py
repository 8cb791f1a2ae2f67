"""One commit of a hub repository in the hub's cache, and which commit a revision is served from.

Only a 404 means that a file does not exist. Every other failure is an error, and leaves no trace.
"""

import contextlib
import os
import secrets
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from urllib.parse import quote

import huggingface_hub as hf
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name

from pipit_model.checkpoint.errors import CheckpointError

_PROBE_SECONDS = 2  # the most that a start from the cache waits for a silent network


class HubDown(CheckpointError):
    """The cache does not say whether a file exists, and the hub cannot be asked."""


class Revision:
    """A branch, tag or commit of a repository."""

    def __init__(self, repo: str, name: str | None) -> None:
        self.repo, self.name = repo, name or "main"
        if ".." in self.name or self.name.startswith("/") or not self.name.isprintable():
            raise CheckpointError(f"cannot fetch {repo}: {name!r} is not a revision")
        with _explaining(repo):
            folder = repo_folder_name(repo_id=repo, repo_type="model")
        self.folder = Path(constants.HF_HUB_CACHE, folder)
        self._ref = self.folder / "refs" / self.name
        # Any program moves the ref above, even for a single file, so Pipit keeps its own. As a
        # ref, it also saves its snapshot from `hf cache prune`. No branch starts with a dot.
        self._pin = self.folder / "refs" / ".pipit" / quote(self.name, safe="")

    def cached(self) -> list["Snapshot"]:
        """What the cache has under this name, with Pipit's own choice first."""
        commits = filter(None, (_read(self._pin), _read(self._ref), self.name))
        snapshots = (Snapshot(self, commit, is_cached=True) for commit in commits)
        return [snapshot for snapshot in snapshots if snapshot.folder.is_dir()]

    def newest(self, *filenames: str) -> "Snapshot":
        """The hub's current commit, which must have one of these files."""
        for filename in filenames:
            with _explaining(self.repo, filename, self.name):
                if commit := _commit_with(self.repo, self.name, filename):
                    return Snapshot(self, commit, is_cached=False)
        raise CheckpointError(
            f"cannot find {self.repo}: it is not a folder, and the hub has no {filenames[0]} "
            f"under that name at {self.name}"
        )

    def serve_from(self, snapshot: "Snapshot") -> None:
        if snapshot.commit == self.name:
            return
        for ref in [self._pin] if snapshot.is_cached else [self._pin, self._ref]:
            if _read(ref) != snapshot.commit:
                with contextlib.suppress(OSError):  # a read-only cache serves all the same
                    _write(ref, snapshot.commit)
        if (served := self.cached()[0]).commit != snapshot.commit and not snapshot.is_cached:
            raise CheckpointError(
                f"cannot update {self.repo}: {self._pin} cannot be written, so {served.folder} "
                "stays in use"
            )


class Snapshot:
    """One that `is_cached` was found in the cache, and asks the hub only what that leaves open."""

    def __init__(self, revision: Revision, commit: str, *, is_cached: bool) -> None:
        self.repo, self.commit, self.is_cached = revision.repo, commit, is_cached
        self.folder = revision.folder / "snapshots" / commit
        # huggingface_hub notes a missing file too, but not from a mirror's plain 404.
        self._absent = [revision.folder / kind / commit for kind in (".pipit_absent", ".no_exist")]

    def holds(self, filename: str) -> bool:
        return (self.folder / filename).exists()

    def offers(self, filename: str) -> bool:
        """Whether the commit has this file, here or on the hub."""
        if self.holds(filename):
            return True
        if self.is_cached and any((folder / filename).exists() for folder in self._absent):
            return False
        if self._find_out(filename):
            return True
        with contextlib.suppress(OSError):
            _write(self._absent[0] / filename, "")
        return False

    def fetch(self, filename: str) -> bool:
        """Download the file, with a progress bar, if it exists and is not here yet."""
        if not self.offers(filename):
            return False
        if not self.holds(filename):
            with _explaining(self.repo, filename, self.commit):
                hf.hf_hub_download(self.repo, filename, revision=self.commit, library_name="pipit")
        return True

    def _find_out(self, filename: str) -> bool:
        if self.is_cached and self._listing:
            return filename in self._listing
        if self.is_cached and self._outage:
            raise HubDown(
                f"the cache does not say whether {self.repo} has {filename}, and {self._outage}"
            )
        with _explaining(self.repo, filename, self.commit):
            return _commit_with(self.repo, self.commit, filename) is not None

    @cached_property
    def _listing(self) -> frozenset[str]:
        """All of the commit's files, if `hf download` or its like has left the list."""
        if not (self.folder.parents[1] / "trees").is_dir():
            return frozenset()  # without the slow import below
        try:
            tree = hf.get_cached_repo_tree(self.repo, revision=self.commit)
        except errors.CachedRepoTreeNotFoundError:
            return frozenset()
        return frozenset(file.path for file in tree)

    @cached_property
    def _outage(self) -> str | None:
        """Why the hub is of no use, if so. It gets one quick question, about a file we have."""
        if not os.access(self.folder, os.W_OK):
            return "it is read-only"
        known = min(path.name for path in self.folder.iterdir() if path.is_file())
        try:
            url = hf.hf_hub_url(self.repo, known, revision=self.commit)
            hf.get_hf_file_metadata(url, timeout=_PROBE_SECONDS, library_name="pipit")
        except Exception as error:  # the hub's HTTP library differs between its versions
            return f"the hub cannot be asked ({_cause(error)})"
        return None


def _commit_with(repo: str, revision: str, filename: str) -> str | None:
    """Unlike a download, this never falls back on the cache or moves a ref."""
    url = hf.hf_hub_url(repo, filename, revision=revision)
    try:
        commit = hf.get_hf_file_metadata(
            url, library_name="pipit", retry_on_errors=True
        ).commit_hash
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        raise
    except errors.HfHubHTTPError as error:
        if error.response.status_code == 404:
            return None
        raise
    if not commit or not commit.isalnum():
        raise ValueError("the reply names no commit, so it is not a hub's: check HF_ENDPOINT")
    return commit


@contextlib.contextmanager
def _explaining(repo: str, filename: str = "", revision: str = "") -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        problem = f"cannot fetch {repo}: it is gated: accept its terms on the hub and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        problem = f"cannot fetch {repo}: it has no revision {revision!r}"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = (
            f"cannot fetch {repo}: there is no such folder or hub model "
            "(a private one needs HF_TOKEN)"
        )
    except errors.OfflineModeIsEnabled:
        problem = (
            f"cannot find {repo}: it is not a folder, and HF_HUB_OFFLINE forbids fetching what "
            "the cache lacks"
        )
    except Exception as error:  # the hub's HTTP library differs between its versions
        problem = f"cannot fetch {repo}: {filename}: {_cause(error)}"
    else:
        return
    raise CheckpointError(problem)


def _cause(error: BaseException) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    if isinstance(error, errors.HfHubHTTPError):
        return f"the hub answered {error.response.status_code} {error.response.reason_phrase}"
    return " ".join(str(error).split()) or type(error).__name__


def _read(ref: Path) -> str | None:
    try:
        return ref.read_text().strip()
    except (OSError, UnicodeDecodeError):
        return None


def _write(path: Path, text: str) -> None:
    """All at once, since servers share a cache."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        draft.write_text(text)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
