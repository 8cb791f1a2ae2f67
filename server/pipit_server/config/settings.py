"""Loads the server's settings. A flag beats PIPIT_<FLAG>, which beats the TOML config file."""

import json
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pipit_model.checkpoint.source import split_revision
from pipit_server.config.options import OPTIONS, ModelOptions, Options, ServerOptions
from pipit_server.config.sampling import SamplingFields
from pipit_server.errors import ServiceError

DEFAULT_MODELS = ("openai-community/gpt2", "microsoft/resnet-50", "digits")

_NAME = re.compile(r"[\w][\w.+@-]*")
_KEY = re.compile(r"[!-+\--~]+")  # printable ASCII, without the comma
_KEY_RULE = "must be printable ASCII with no space or comma, and not empty"
_PATHS = (
    *("source", "base", "draft", "tokenizer", "chat_template"),
    *("api_key_file", "tls_cert", "tls_key", "tls_client_ca"),
)


class SettingsError(Exception):
    pass


class ModelSettings(ModelOptions):
    name: str
    source: str
    classifier_dtype: str = "float32"  # --dtype is meant for transformers; a table's sets this too
    sampling: SamplingFields = SamplingFields.parse({})
    hang_seconds: float = ServerOptions.model_fields["hang_seconds"].default  # the server's


class _ModelLayers(Options):
    """Where a model's options come from, weakest first."""

    shared: dict[str, Any] = {}
    tables: dict[str, dict[str, Any]] = {}
    overrides: dict[str, Any] = {}

    def resolve(self, name: str, source: str, asked: Mapping[str, Any]) -> ModelSettings:
        table = self.tables.get(name, {})
        values = self.shared | table | self.overrides | dict(asked)
        if (dtype := asked.get("dtype", table.get("dtype", "auto"))) != "auto":
            values["classifier_dtype"] = dtype
        return ModelSettings.model_validate(values | {"name": name, "source": source})


class Settings(ServerOptions):
    """All settings, resolved. Here `api_key` also holds the keys of `api_key_file`."""

    models: tuple[ModelSettings, ...]
    layers: _ModelLayers = _ModelLayers()

    @property
    def admits_anyone(self) -> bool:
        """The admin key does not count, since by itself it guards only the changing of models."""
        return not (self.api_key or self.tls_client_ca)

    def for_one_model(self) -> "Settings":
        """With only one model, --dtype can mean no other, so it applies even to a classifier."""
        [model] = self.models
        if model.dtype != "auto":
            model = model.model_copy(update={"classifier_dtype": model.dtype})
        return self.model_copy(update={"models": (model,), "on_demand": False})

    def offered(self, hub_ids: Iterable[str]) -> list[ModelSettings]:
        """For --on-demand: the tables that have a source, and then these downloaded models."""
        layers, offered = self.layers, []
        for name, table in layers.tables.items():
            if table.get("source"):
                offered.append(layers.resolve(name, table["source"], {}))
        for hub_id in hub_ids:
            # As at the start, a table without a source may be named by the id's last part.
            last_part = hub_id.rpartition("/")[2]
            is_own = "source" not in layers.tables.get(last_part, {})
            found = layers.resolve(last_part if is_own else hub_id, hub_id, {})
            offered.append(found.model_copy(update={"name": hub_id}))
        return offered

    def another_model(self, name: str, table: Mapping[str, Any]) -> ModelSettings:
        """For a model that is loaded at run time. `table` beats the server's own settings."""
        if not _NAME.fullmatch(name) or len(name) > 200:
            raise SettingsError(f"the name {name!r:.60} must be up to 200 letters, digits and ._-")
        given = {key: value for key, value in table.items() if value is not None}
        if not (isinstance(source := given.get("source"), str) and source.isprintable() and source):
            raise SettingsError("`source` must be a hub id or a folder")
        return self.layers.resolve(name, source, _read_table(given, _MODEL_KEYS, ""))


_MODEL_KEYS = ["source", *ModelOptions.model_fields, *SamplingFields.model_fields]


def load_settings(
    models: Sequence[str], flags: Mapping[str, Any], environment: Mapping[str, str]
) -> Settings:
    """`flags` holds the options that were given, and perhaps `config`."""
    variables = {
        name: value
        for name in (*OPTIONS, "config", "models")
        # Kubernetes sets PIPIT_PORT=tcp://... in any pod beside a Service named pipit.
        if (value := environment.get(f"PIPIT_{name.upper()}")) and not value.startswith("tcp://")
    }
    config = flags.get("config") or variables.get("config")
    shared, tables = _read_config(Path(config)) if config else ({}, {})
    overrides = _checked(variables, "PIPIT_{}", str.upper) | _checked(
        flags, "--{}", lambda name: name.replace("_", "-")
    )

    listed = models or variables.get("models", "").replace(",", " ").split()
    layers = _ModelLayers(
        shared=_only(ModelSettings, shared),
        tables=tables,
        overrides=_only(ModelSettings, overrides),
    )
    chosen: dict[str, ModelSettings] = {}
    in_file = [f"{name}={table['source']}" for name, table in tables.items() if table.get("source")]
    server = _only(ServerOptions, shared | overrides)
    is_complete = bool(listed or server.get("on_demand"))
    for text in listed if is_complete else in_file or DEFAULT_MODELS:
        name, source = _split_name(text)
        if name in chosen:
            raise SettingsError(f"two models are named {name}: tell them apart as NAME={source}")
        if text == name:  # a bare name may be that of a table in the config file
            source = tables.get(name, {}).get("source", source)
        chosen[name] = layers.resolve(name, source, {})
    if not is_complete and (unused := tables.keys() - chosen.keys()):
        raise SettingsError(f"{config}: [models.{min(unused)}] needs a `source`")
    server["api_key"] = _gather_keys(ServerOptions(**server))
    return Settings(**server, models=tuple(chosen.values()), layers=layers)


def quieten_libraries() -> None:
    """Sets the variables that other libraries read when they are imported.

    Idle BLAS threads would compete with the engine, and gRPC's fork hooks only log noise.
    """
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


def _gather_keys(options: ServerOptions) -> tuple[str, ...]:
    """An empty key or file is an error, since it would leave the server open by mistake."""
    keys = [("an API key", key) for key in options.api_key]
    if path := options.api_key_file:
        lines = enumerate(map(str.strip, _read_text(Path(path), "text").splitlines()), 1)
        from_file = [(f"{path}: line {n}", key) for n, key in lines if key and key[0] != "#"]
        if not from_file:
            raise SettingsError(f"{path} holds no key")
        keys += from_file
    admin = [] if options.admin_key is None else [("the admin key", options.admin_key)]
    for place, key in keys + admin:
        if not _KEY.fullmatch(key):
            raise SettingsError(f"{place} {_KEY_RULE}")
    return tuple(dict.fromkeys(key for _, key in keys))


def _split_name(text: str) -> tuple[str, str]:
    name, equals, source = text.partition("=")
    if not equals or Path(text).exists():
        path = Path(split_revision(text)[0]).expanduser()
        last_part = path.resolve().name if path.name in ("", "..") else path.name
        return re.sub(r"[^\w.+@-]", "-", last_part), text
    if not _NAME.fullmatch(name) or not source:
        raise SettingsError(f"{text!r} must be NAME=MODEL, with a NAME of letters, digits and ._-")
    return name, source


def _only(options: type[Options], values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name in options.model_fields}


def _checked(
    values: Mapping[str, Any], where: str, spell: Callable[[str], str] = str
) -> dict[str, Any]:
    """The options among `values`, converted. `where` and `spell` name one for an error."""
    checked: dict[str, Any] = {}
    for options in (ServerOptions, ModelOptions):
        try:
            checked |= options(**_only(options, values)).model_dump(exclude_unset=True)
        except ValidationError as invalid:
            error = invalid.errors()[0]
            rule = re.sub(r"^\w+ should", "must", error["msg"])
            name = where.replace("{}", spell(str(error["loc"][0])))
            is_secret = error["loc"][0] in ("api_key", "admin_key")
            found = "" if is_secret else f", but is {error['input']!r}"
            raise SettingsError(f"{name} {rule}{found}") from None
    return checked


def _read_text(path: Path, kind: str) -> str:
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise SettingsError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise SettingsError(f"{path} is not valid {kind}: {error}") from None


def _read_config(path: Path) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """The top-level options, and each model's table."""
    try:
        values = tomllib.loads(_read_text(path, "TOML"))
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"{path} is not valid TOML: {error}") from None
    tables = values.pop("models", {})
    if not isinstance(tables, dict) or not all(isinstance(t, dict) for t in tables.values()):
        raise SettingsError(f"{path}: `models` must hold tables, as in [models.gpt2]")
    if misnamed := [
        n for n, table in tables.items() if "source" in table and not _NAME.fullmatch(n)
    ]:
        raise SettingsError(f"{path}: the name {misnamed[0]!r} must be letters, digits and ._-")
    return _beside(path, _read_table(values, list(OPTIONS), f"{path}: ")), {
        name: _beside(path, _read_table(table, _MODEL_KEYS, f"{path}: [models.{name}] "))
        for name, table in tables.items()
    }


def _beside(config: Path, table: dict[str, Any]) -> dict[str, Any]:
    """A path in a config file is relative to that file."""
    paths = {key: config.parent.absolute() / table[key] for key in _PATHS if table.get(key)}
    return table | {key: str(path) for key, path in paths.items() if path.exists()}


def _read_table(raw: dict[str, Any], known: list[str], where: str) -> dict[str, Any]:
    values = {key.replace("-", "_"): value for key, value in raw.items()}
    if unknown := values.keys() - set(known):
        raise SettingsError(f"{where}unknown key `{min(unknown)}`; the keys are {', '.join(known)}")
    table = _checked(values, where + "`{}`")
    if "source" in values:
        table["source"] = str(values["source"])
    if sampling := {key: values[key] for key in values.keys() & SamplingFields.model_fields.keys()}:
        try:
            table["sampling"] = SamplingFields.parse(sampling)
        except ServiceError as error:
            raise SettingsError(f"{where}{error}") from None
    return table
