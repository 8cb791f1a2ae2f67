"""Finds a model's folder: as given, in the hub's cache, or by downloading it."""

import contextlib
from functools import partial
from pathlib import Path

from pipit_model.bundled import digits_folder
from pipit_model.checkpoint.config import Config
from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.checkpoint.tensors import INDEX_FILE, WEIGHTS_FILE, weight_files

CONFIG_FILE = "config.json"
ADAPTER_CONFIG_FILE = "adapter_config.json"
ADAPTER_WEIGHTS_FILE = "adapter_model.safetensors"
_SETTINGS_FILES = (
    "generation_config.json",
    "preprocessor_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
_OLD_TOKENIZER_FILES = ("vocab.json", "merges.txt", "added_tokens.json")


def split_revision(source: str) -> tuple[str, str | None]:
    """Split `MODEL@REVISION`. A folder keeps any @ in its name."""
    if "@" not in source or Path(source).expanduser().exists():
        return source, None
    name, _, revision = source.rpartition("@")
    return name, revision


def locate(source: str, *, weights: bool = True, refresh: bool = False) -> Path:
    """The folder of `source`, which is a path, `hub-id[@revision]`, or the bundled `digits`.

    A complete copy in the cache is used without asking the hub, unless `refresh` is set, so a
    server starts at once and its answers do not change under it.
    """
    name, revision = split_revision(source)
    path = Path(name).expanduser()
    if source == "digits" and not (path / CONFIG_FILE).exists():
        return digits_folder()
    if path.is_dir():
        return path.absolute()
    if path.exists():
        raise CheckpointError(f"{path} is a file: name the folder that holds {CONFIG_FILE}")
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise CheckpointError(f"the folder {path} does not exist")
    cached = None if refresh else _cached_folder(name, revision)
    if cached is not None and _is_complete(cached, weights):
        return cached
    return _download(name, revision, weights)


def has_tokenizer(folder: Path) -> bool:
    return (folder / "tokenizer.json").exists() or all(
        (folder / name).exists() for name in ("vocab.json", "merges.txt")
    )


def _cached_folder(repo: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    with contextlib.suppress(ValueError):  # a malformed id, which the download reports
        for filename in (CONFIG_FILE, ADAPTER_CONFIG_FILE):
            found = try_to_load_from_cache(repo, filename, revision=revision)
            if isinstance(found, str):
                return Path(found).parent
    return None


def _is_complete(folder: Path, weights: bool) -> bool:
    """Another program, or a download cut short, may have cached only some of the files."""
    if (folder / ADAPTER_CONFIG_FILE).exists():
        return (folder / ADAPTER_WEIGHTS_FILE).exists()
    try:
        if weights and not all(path.exists() for path in weight_files(folder)):
            return False
        reads_text = "vocab_size" in Config.read(folder / CONFIG_FILE).values
    except CheckpointError:
        return False
    return has_tokenizer(folder) or not reads_text


def _download(repo: str, revision: str | None, weights: bool) -> Path:
    config = _fetch(repo, revision, CONFIG_FILE) or _fetch(repo, revision, ADAPTER_CONFIG_FILE)
    if config is None:
        raise CheckpointError(
            f"cannot find {repo}: it is not a folder or in the cache, and the hub is out of reach "
            f"or has no {CONFIG_FILE} under that name" + (f" at {revision}" if revision else "")
        )
    folder = config.parent
    fetch = partial(_fetch, repo, folder.name)  # from one commit, even if the branch moves
    for filename in _SETTINGS_FILES:
        fetch(filename)
    if not fetch("tokenizer.json"):
        for filename in _OLD_TOKENIZER_FILES:
            fetch(filename)
    wanted = ADAPTER_WEIGHTS_FILE if config.name == ADAPTER_CONFIG_FILE else WEIGHTS_FILE
    if weights and not fetch(wanted):
        if not fetch(INDEX_FILE):
            raise CheckpointError(
                f"cannot fetch {repo}: the hub is out of reach or has no {wanted} for it. "
                "Pipit reads safetensors only, since loading pickled weights can run code"
            )
        for shard in weight_files(folder):
            fetch(shard.name)
    return folder


def _fetch(repo: str, revision: str | None, filename: str) -> Path | None:
    """Download with a progress bar. None if there is no such file, or no hub to ask."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(repo, filename, revision=revision, library_name="pipit"))
    except errors.EntryNotFoundError:
        return None
    except errors.GatedRepoError:
        cause = "it is gated: accept its terms on the hub and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        cause = f"it has no revision {revision!r}"
    except errors.RepositoryNotFoundError:
        cause = "there is no such folder or hub model (a private one needs HF_TOKEN)"
    except Exception as error:  # the hub's HTTP library differs between its versions
        cause = f"{filename}: {error}"
    raise CheckpointError(f"cannot fetch {repo}: {cause}")
