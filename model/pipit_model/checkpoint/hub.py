"""One commit of a hub repository in the hub's cache, and which commit a revision is served from.

huggingface_hub does all the talking, always about one commit. Its client takes long to import, so
nothing here touches it while the cache has the answer.
"""

import contextlib
import os
import secrets
from functools import cached_property
from pathlib import Path
from urllib.parse import quote

import huggingface_hub as hf

from pipit_model.checkpoint.errors import CheckpointError, HubDown
from pipit_model.checkpoint.offline import MAY_DOWNLOAD, hub_cache

_LISTING_SECONDS = 60
_CACHED_LISTING_SECONDS = 2  # the most that a start from the cache waits for a silent network


class Revision:
    """A branch, tag or commit of a repository."""

    def __init__(self, repo: str, name: str | None) -> None:
        self.repo, self.name = repo, name or "main"
        if ".." in self.name or self.name.startswith("/") or not self.name.isprintable():
            raise CheckpointError(f"cannot fetch {repo}: {name!r} is not a revision")
        self.folder = hub_cache() / "--".join(["models", *repo.split("/")])
        self._ref = self.folder / "refs" / self.name
        # Any program moves the ref above, even for a single file, so Pipit keeps a second one. It
        # also saves its snapshot from `hf cache prune`. No branch starts with a dot.
        self._pin = self.folder / "refs" / ".pipit" / quote(self.name, safe="")

    def cached(self) -> list["Snapshot"]:
        """What the cache has under this name, with the pinned commit first."""
        commits = filter(None, (_read(self._pin), _read(self._ref), self.name))
        snapshots = (Snapshot(self, commit) for commit in commits)
        return [snapshot for snapshot in snapshots if snapshot.folder.is_dir()]

    def newest(self) -> "Snapshot":
        """The commit that the hub has under this name now."""
        from huggingface_hub.errors import HfHubHTTPError

        _require_downloads(self.repo, "its weights")
        try:
            return Snapshot(self, *_ask_hub(self.repo, self.name, _LISTING_SECONDS))
        except Exception as error:  # the hub's HTTP library differs between its versions
            source = self.repo if self.name == "main" else f"{self.repo}@{self.name}"
            is_answer = isinstance(error, HfHubHTTPError | ValueError)
            failure = CheckpointError if is_answer else HubDown
            raise failure(f"cannot fetch {source}: {_cause(error)}") from None

    def serve_from(self, snapshot: "Snapshot") -> None:
        """Pins the commit. One that was just downloaded is shown to other programs too."""
        if not MAY_DOWNLOAD.get():
            return
        is_download = snapshot.hub_files is not None
        for ref in [self._pin, self._ref] if is_download else [self._pin]:
            if snapshot.commit not in (self.name, _read(ref)):
                _try_to_write(ref, snapshot.commit)
        if is_download and (served := self.cached()[0]).commit != snapshot.commit:
            raise CheckpointError(
                f"cannot update {self.repo}: {self._pin} cannot be written, so {served.folder} "
                "stays in use"
            )


class Snapshot:
    """A commit's folder. `hub_files` lists the commit, unless it was only found in the cache."""

    def __init__(self, revision: Revision, commit: str, hub_files: set[str] | None = None) -> None:
        self.repo, self.commit, self.hub_files = revision.repo, commit, hub_files
        self._root, self.folder = revision.folder, revision.folder / "snapshots" / commit

    def holds(self, filename: str) -> bool:
        return (self.folder / filename).exists()

    def offers(self, filename: str) -> bool:
        """Whether the commit has this file, here or on the hub."""
        # huggingface_hub notes a missing file in the first folder, and older Pipits in the second.
        notes = [self._root / at / self.commit / filename for at in (".no_exist", ".pipit_absent")]
        if self.holds(filename):
            return True
        if not self.hub_files and any(map(Path.exists, notes)):
            return False
        if isinstance(files := self.hub_files or self._files_or_outage, str):
            raise HubDown(f"the cache does not say whether {self.repo} has {filename}, and {files}")
        if filename not in files:
            _try_to_write(notes[0], "")
        return filename in files

    def fetch(self, filename: str) -> bool:
        """Downloads the file, with a progress bar, if it exists and is not here yet."""
        if self.offers(filename) and not self.holds(filename):
            _require_downloads(self.repo, filename)
            try:
                hf.hf_hub_download(self.repo, filename, revision=self.commit, library_name="pipit")
            except Exception as error:
                cause = _cause(error)
                raise CheckpointError(f"cannot fetch {self.repo}: {filename}: {cause}") from None
        return self.holds(filename)

    @cached_property
    def _files_or_outage(self) -> set[str] | str:
        """The commit's files, from the list that `hf download` leaves or else from the hub."""
        from huggingface_hub.errors import CachedRepoTreeNotFoundError

        with contextlib.suppress(CachedRepoTreeNotFoundError):
            return {file.path for file in hf.get_cached_repo_tree(self.repo, revision=self.commit)}
        if not MAY_DOWNLOAD.get():
            return "the hub is not asked"
        if not os.access(self.folder, os.W_OK):
            return "it is read-only"
        try:
            return _ask_hub(self.repo, self.commit, _CACHED_LISTING_SECONDS)[1]
        except Exception as error:
            return f"the hub cannot be asked ({_cause(error)})"


def _require_downloads(repo: str, lack: str) -> None:
    if not MAY_DOWNLOAD.get():
        raise CheckpointError(f"the cache lacks {lack}: run `pipit pull {repo}`")


def _ask_hub(repo: str, revision: str, timeout: float) -> tuple[str, set[str]]:
    """The revision's commit and the names of its files."""
    info = hf.HfApi(library_name="pipit").model_info(repo, revision=revision, timeout=timeout)
    if not (info.sha and info.sha.isalnum() and info.siblings):
        raise ValueError("the reply lists no commit, so it is not a hub's: check HF_ENDPOINT")
    return info.sha, {file.rfilename for file in info.siblings}


def _cause(error: BaseException) -> str:
    from huggingface_hub import errors

    match error:
        case errors.LocalEntryNotFoundError() if error.__cause__:
            return _cause(error.__cause__)
        case errors.GatedRepoError():
            return "it is gated: accept its terms on the hub and set HF_TOKEN"
        case errors.RevisionNotFoundError():
            return "it has no such revision"
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            return "there is no such folder or hub model (a private one needs HF_TOKEN)"
        case errors.OfflineModeIsEnabled():
            return "HF_HUB_OFFLINE forbids it"
        case errors.HfHubHTTPError(response=response):
            return f"the hub answered {response.status_code} {response.reason_phrase}"
    return " ".join(str(error).split()) or type(error).__name__


def _read(ref: Path) -> str | None:
    try:
        return ref.read_text().strip()
    except (OSError, ValueError):
        return None


def _try_to_write(path: Path, text: str) -> None:
    """Atomically, since servers share a cache. A read-only cache serves all the same."""
    partial = path.with_name(f"{path.name}.{secrets.token_hex(4)}.tmp")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(text)
        partial.replace(path)
