"""The server's settings. A flag beats PIPIT_<FLAG>, which beats the TOML config file."""

import re
import tomllib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from pipit_model.checkpoint.source import split_revision
from pipit_server.service.errors import ServiceError
from pipit_server.service.schema import SamplingFields

DEFAULT_MODELS = ("openai-community/gpt2", "microsoft/resnet-50", "digits")

_NAME = re.compile(r"[\w][\w.+@-]*")


class SettingsError(Exception):
    pass


class _Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class ServerOptions(_Options):
    host: str = Field("127.0.0.1", min_length=1, description="address to listen on")
    port: int = Field(8000, ge=0, le=65535, description="REST port; 0 picks a free one")
    grpc_port: int = Field(50051, ge=0, le=65535, description="gRPC port; 0 picks a free one")
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="auto takes a GPU if any")
    threads: int | None = Field(
        None, ge=1, le=256, description="CPU threads (default: the usable cores, up to 16)"
    )
    grace_seconds: float = Field(25, ge=0, description="time to finish requests at shutdown")


class ModelOptions(_Options):
    """These apply to each model, and a [models.NAME] table sets them for one."""

    dtype: Literal["auto", "float32", "float16", "bfloat16", "int8"] = Field(
        "auto", description="of a decoder's weights and KV cache; auto is 16 bits"
    )
    max_running: int | None = Field(
        None, ge=1, le=4096, description="requests in one batch (default: 64, or 256 on a GPU)"
    )
    max_waiting: int = Field(1024, ge=0, description="requests queued beyond those, before a 429")
    kv_cache_tokens: int | None = Field(
        None, ge=2, description="size of the KV cache (default: from the limits and free memory)"
    )
    step_tokens: int | None = Field(
        None,
        ge=1,
        description="tokens in one step; fewer keeps streams smoother beside long prompts",
    )
    context_length: int | None = Field(
        None, ge=2, description="cap on prompt plus reply (default: the model's own)"
    )
    speculation: Literal["auto", "off"] = Field(
        "auto", description="guess tokens from the text so far, on the CPU; replies stay the same"
    )
    deterministic: bool = Field(
        False, description="on a GPU, sum in an order that does not depend on the batch"
    )
    tokenizer: str | None = Field(None, description="hub id or folder to take the tokenizer from")
    chat_template: str | None = Field(None, description="Jinja file to use as the chat template")


class ModelSettings(ModelOptions):
    name: str
    source: str
    classifier_dtype: str = "float32"  # only a table's own `dtype` changes it
    sampling: SamplingFields = SamplingFields.parse({})


class Settings(ServerOptions):
    models: tuple[ModelSettings, ...]


OPTIONS = ServerOptions.model_fields | ModelOptions.model_fields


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
    from_config = [
        f"{name}={table['source']}" for name, table in tables.items() if "source" in table
    ]
    chosen: dict[str, ModelSettings] = {}
    for text in listed or from_config or DEFAULT_MODELS:
        name, source = _split_name(text)
        if name in chosen:
            raise SettingsError(f"two models are named {name}: tell them apart as NAME={source}")
        table = tables.get(name, {})
        if text == name:  # only the name of a table
            source = table.get("source", source)
        own = _only(ModelOptions, shared) | table | _only(ModelOptions, overrides)
        if table.get("dtype", "auto") != "auto":
            own["classifier_dtype"] = table["dtype"]
        chosen[name] = ModelSettings.model_validate(own | {"name": name, "source": source})
    if not listed and (unused := tables.keys() - chosen.keys()):
        raise SettingsError(f"{config}: [models.{min(unused)}] needs a `source`")
    return Settings(**_only(ServerOptions, shared | overrides), models=tuple(chosen.values()))


def _split_name(text: str) -> tuple[str, str]:
    name, equals, source = text.partition("=")
    if not equals or Path(text).exists():
        path = Path(split_revision(text)[0]).expanduser()
        last_part = path.resolve().name if path.name in ("", "..") else path.name
        return re.sub(r"[^\w.+@-]", "-", last_part), text
    if not _NAME.fullmatch(name) or not source:
        raise SettingsError(f"{text!r} must be NAME=MODEL, with a NAME of letters, digits and ._-")
    return name, source


def _only(options: type[_Options], values: Mapping[str, Any]) -> dict[str, Any]:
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
            rule = error["msg"].replace("Input should", "must")
            name = where.replace("{}", spell(str(error["loc"][0])))
            raise SettingsError(f"{name} {rule}, but is {error['input']!r}") from None
    return checked


def _read_config(path: Path) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """The top-level options, and each model's table."""
    try:
        data = path.read_bytes()
        values = tomllib.loads(
            data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        )
    except OSError as error:
        raise SettingsError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"{path} is not valid TOML: {error}") from None
    tables = values.pop("models", {})
    if not isinstance(tables, dict) or not all(isinstance(t, dict) for t in tables.values()):
        raise SettingsError(f"{path}: `models` must hold tables, as in [models.gpt2]")
    return _read_table(values, list(OPTIONS), path, ""), {
        name: _read_table(
            table,
            ["source", *ModelOptions.model_fields, *SamplingFields.model_fields],
            path,
            f"[models.{name}] ",
        )
        for name, table in tables.items()
    }


def _read_table(raw: dict[str, Any], known: list[str], path: Path, title: str) -> dict[str, Any]:
    values = {key.replace("-", "_"): value for key, value in raw.items()}
    where = f"{path}: {title}"
    if unknown := values.keys() - set(known):
        raise SettingsError(f"{where}unknown key `{min(unknown)}`; the keys are {', '.join(known)}")
    table = _checked(values, where + "`{}`")
    if "source" in values:
        table["source"] = str(values["source"])
    for key in ("source", "tokenizer", "chat_template"):
        # A path in a config file is relative to that file.
        if table.get(key) and (path.parent / table[key]).exists():
            table[key] = str(path.parent.absolute() / table[key])
    if sampling := {key: values[key] for key in values.keys() & SamplingFields.model_fields.keys()}:
        try:
            table["sampling"] = SamplingFields.parse(sampling)
        except ServiceError as error:
            raise SettingsError(f"{where}{error}") from None
    return table
