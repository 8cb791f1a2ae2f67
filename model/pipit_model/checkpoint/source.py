"""Finds a model's folder: as given, in the hub's cache, or by downloading it."""

import contextlib
import logging
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol, Self

from pipit_model.bundled import digits_folder
from pipit_model.checkpoint.config import Config
from pipit_model.checkpoint.errors import CheckpointError, HubDown
from pipit_model.checkpoint.hub import Revision, Snapshot
from pipit_model.checkpoint.other_formats import gguf_error, refuse_other_formats
from pipit_model.checkpoint.tensors import INDEX_FILE, WEIGHTS_FILE, weight_files

logger = logging.getLogger(__name__)

CONFIG_FILE = "config.json"
ADAPTER_CONFIG_FILE = "adapter_config.json"
ADAPTER_WEIGHTS_FILE = "adapter_model.safetensors"
PREPROCESSOR_FILE = "preprocessor_config.json"
MODULES_FILE = "modules.json"
CHAT_TEMPLATE_FILES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}
_TEXT_SETTINGS_FILES = (
    *("generation_config.json", "tokenizer_config.json"),
    *CHAT_TEMPLATE_FILES.values(),
)


class Checkpoint(Protocol):
    """The files of one kind of model. The static methods work before the weights are there."""

    @staticmethod
    def recognises(folder: Path) -> bool:
        """Whether the folder is meant as this kind. `open` says what is wrong with it."""

    @staticmethod
    def screen(folder: Path) -> None:
        """Refuse what the config alone shows to be unsupported."""

    @staticmethod
    def fetch_side_files(snapshot: Snapshot, essential: bool) -> None:
        """Fetch the files beside the config and weights: the `essential` ones, or the others.

        A file is essential if a default would silently take its place and change the answers.
        """

    @classmethod
    def open(cls, folder: Path) -> Self:
        """A kind that recognises adapters also takes a second argument, which is --base."""

    @property
    def files(self) -> tuple[Path, ...]:
        """Every file that the model's answers depend on."""

    @property
    def parameters(self) -> int: ...

    def summary(self) -> list[str]:
        """The lines of `pipit inspect`."""


KindOf = Callable[[Path], type[Checkpoint]] | None  # None stands for a tokenizer alone


def split_revision(source: str) -> tuple[str, str | None]:
    """Split `MODEL@REVISION`. A folder keeps any @ in its name."""
    if "@" not in source or Path(source).expanduser().exists():
        return source, None
    name, _, revision = source.rpartition("@")
    return name, revision


def locate(source: str, kind_of: KindOf, *, refresh: bool = False) -> Path:
    """The folder of `source`, which is a path, `hub-id[@revision]`, or the bundled `digits`.

    A whole copy in the cache is used without asking the hub, unless `refresh` is set, so a
    server starts at once and its answers do not change under it.
    """
    with locating(source, kind_of, refresh=refresh) as folder:
        return folder


@contextlib.contextmanager
def locating(source: str, kind_of: KindOf, *, refresh: bool = False) -> Iterator[Path]:
    """As `locate`, but a download replaces the copy in use only if the block succeeds too."""
    if folder := _local_folder(source):
        yield folder
        return
    revision = Revision(*split_revision(source))
    cached = next((found for found in revision.cached() if _has_large_files(found, kind_of)), None)
    try:
        snapshot = cached if cached and not refresh else revision.newest()
    except HubDown as error:
        if not cached:
            raise
        logger.warning("%s. The copy in the cache stays, and may not be the newest", error)
        snapshot = cached
    if snapshot is cached:
        _complete(snapshot, kind_of)
    else:
        _download(snapshot, kind_of)
    yield snapshot.folder
    revision.serve_from(snapshot)


def screen_cached(source: str, kind_of: Callable[[Path], type[Checkpoint]]) -> None:
    """Refuses a model whose files in the cache already show that no download would help."""
    for snapshot in Revision(*split_revision(source)).cached()[:1]:
        if any(snapshot.folder.rglob("*.gguf")) and not snapshot.holds(CONFIG_FILE):
            raise gguf_error(snapshot.repo)
        if snapshot.holds(CONFIG_FILE) or is_adapter(snapshot.folder):
            kind_of(snapshot.folder).screen(snapshot.folder)
        with contextlib.suppress(HubDown):  # the cache does not say which files the hub has
            if not any(map(snapshot.offers, (WEIGHTS_FILE, INDEX_FILE, ADAPTER_CONFIG_FILE))):
                _require(snapshot, WEIGHTS_FILE)


def has_tokenizer(folder: Path) -> bool:
    return (folder / "tokenizer.json").exists() or all(
        (folder / name).exists() for name in ("vocab.json", "merges.txt")
    )


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG_FILE).exists()


def fetch_tokenizer(snapshot: Snapshot, *, or_word_pieces: bool = False) -> None:
    if snapshot.fetch("tokenizer.json"):
        return
    if snapshot.fetch("vocab.json"):
        snapshot.fetch("merges.txt")
    elif or_word_pieces:
        snapshot.fetch("vocab.txt")


def fetch_text_files(snapshot: Snapshot) -> None:
    fetch_tokenizer(snapshot, or_word_pieces=True)
    for filename in _TEXT_SETTINGS_FILES:
        snapshot.fetch(filename)
    fetch_token_lists(snapshot)


def fetch_token_lists(snapshot: Snapshot) -> None:
    settings = Config.read(snapshot.folder / "tokenizer_config.json", optional=True)
    if "added_tokens_decoder" not in settings.values:
        snapshot.fetch("special_tokens_map.json")
        snapshot.fetch("added_tokens.json")


def _local_folder(source: str) -> Path | None:
    name, _ = split_revision(source)
    path = Path(name).expanduser()
    if source == "digits" and not (path / CONFIG_FILE).exists():
        return digits_folder()
    if path.is_dir():
        return path.absolute()
    if re.search(r"\.gguf$|gguf:\w+$", name, re.IGNORECASE):  # a file, or llama.cpp's REPO:QUANT
        raise gguf_error(name)
    if path.exists():
        refuse_other_formats(path)
        raise CheckpointError(f"{path} is a file: name the folder that holds {CONFIG_FILE}")
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise CheckpointError(f"the folder {path} does not exist")
    return None


def _has_large_files(snapshot: Snapshot, kind_of: KindOf) -> bool:
    """Whether only small files are missing. Otherwise the newest commit is as quick to fetch."""
    if not kind_of and has_tokenizer(snapshot.folder):
        return True
    if is_adapter(snapshot.folder):
        return snapshot.holds(ADAPTER_WEIGHTS_FILE)
    try:
        return all(path.exists() for path in weight_files(snapshot.folder))
    except CheckpointError:
        return False


def _complete(snapshot: Snapshot, kind_of: KindOf) -> None:
    """Fetches the side files, since another program may have cached only those it needed."""
    try:
        if kind_of:
            if not is_adapter(snapshot.folder):
                snapshot.fetch(CONFIG_FILE)
            # It decides the kind. Each kind to which it matters asks for it again.
            with contextlib.suppress(HubDown):
                snapshot.fetch(MODULES_FILE)
            kind_of(snapshot.folder).fetch_side_files(snapshot, essential=True)
    except HubDown as error:
        raise CheckpointError(
            f"{error}. Run `pipit pull {snapshot.repo}`, or name {snapshot.folder} to use it as is"
        ) from None
    try:
        if kind_of:
            kind_of(snapshot.folder).fetch_side_files(snapshot, essential=False)
        else:
            fetch_text_files(snapshot)
    except HubDown as error:  # most models lack one of these, and most caches do not note it
        logger.warning("%s; going on without it. `pipit pull %s` settles it", error, snapshot.repo)


def _download(snapshot: Snapshot, kind_of: KindOf) -> None:
    """The weights come last, so that a refusal is quick and they show that the rest is there."""
    suffixes = {Path(name).suffix for name in snapshot.hub_files or ()}
    if kind_of and ".gguf" in suffixes and ".safetensors" not in suffixes:
        raise gguf_error(snapshot.repo)
    if not (snapshot.fetch(CONFIG_FILE) or snapshot.offers(ADAPTER_CONFIG_FILE)):
        raise CheckpointError(f"cannot fetch {snapshot.repo}: it has no {CONFIG_FILE}")
    if not kind_of:
        fetch_text_files(snapshot)
        return
    # A repository with weights of its own is that model, even beside an adapter.
    if not (snapshot.holds(CONFIG_FILE) and any(map(snapshot.offers, (WEIGHTS_FILE, INDEX_FILE)))):
        snapshot.fetch(ADAPTER_CONFIG_FILE)
    snapshot.fetch(MODULES_FILE)  # which makes an embedding model even of a decoder
    kind = kind_of(snapshot.folder)
    kind.screen(snapshot.folder)
    for essential in (True, False):
        kind.fetch_side_files(snapshot, essential)
    if is_adapter(snapshot.folder):
        _require(snapshot, ADAPTER_WEIGHTS_FILE)
    elif snapshot.offers(WEIGHTS_FILE) or not snapshot.fetch(INDEX_FILE):
        _require(snapshot, WEIGHTS_FILE)
    else:
        for shard in weight_files(snapshot.folder):
            _require(snapshot, shard.name)


def _require(snapshot: Snapshot, filename: str) -> None:
    if not snapshot.fetch(filename):
        raise CheckpointError(
            f"cannot fetch {snapshot.repo}: the hub has no {filename} for it. "
            "Pipit reads safetensors only, since loading pickled weights can run code. The hub "
            'converts many such models, in a pull request titled "Adding `safetensors` variant": '
            f"look for its number N under the model's Community tab, and name {snapshot.repo}"
            "@refs/pr/N. Otherwise convert it with transformers' `save_pretrained`"
        )
