"""Pipit's own classifier folder, which docs/classifiers.md specifies.

Every later release must open what this one writes. So the meaning of a key never changes, and
whatever is unknown is refused rather than skipped.
"""

from dataclasses import asdict
from typing import Any, Final, Literal

from pipit_model.checkpoint.config import Config
from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.checkpoint.tensors import TensorIndex
from pipit_model.classifiers.folders import fields, layer_entries
from pipit_model.classifiers.layers import Description
from pipit_model.classifiers.table_input import TableInput
from pipit_model.classifiers.tables import CategoryColumn, Column, DateColumn, NumberColumn
from pipit_model.inputs.pictures import FILTERS, ImageInput

FORMAT = "pipit-classifier"
VERSION = 2

_ROUNDINGS: Final = ("down", "even")


def compose(
    source: TableInput | ImageInput,
    layers: list[dict[str, Any]],
    labels: list[str],
    threshold: float | None,
    metadata: dict[str, Any],
) -> dict[str, Any]:
    """The contents of config.json, in the newest version."""
    if isinstance(source, ImageInput):
        described = {"type": "image", **asdict(source)}
    else:
        columns = [
            {"type": column.type} | {key: x for key, x in asdict(column).items() if x is not None}
            for column in source.columns
        ]
        described = {"type": "table", "columns": columns}
    sigmoid = {"type": "sigmoid", "threshold": threshold}
    return {
        "format": FORMAT,
        "format_version": VERSION,
        "metadata": metadata,
        "labels": labels,
        "output": {"type": "softmax"} if threshold is None else sigmoid,
        "layers": layers,
        "input": described,
    }


def describe(config: Config, index: TensorIndex) -> Description:
    if config.size("format_version") > VERSION:
        raise config.error("format_version", f"at most {VERSION}: upgrade Pipit to open this model")
    fields.allow_only(
        config, "format", "format_version", "metadata", "labels", "output", "layers", "input"
    )
    section = config.section("input")
    is_table = section.one_of("type", ["table", "image"]) == "table"
    source = _table(section) if is_table else _image(section)
    layers, shape = layer_entries.read_layers(config, index, source.shape)
    if not isinstance(labels := config.get("labels"), list) or {*map(type, labels)} != {str}:
        raise config.error("labels", "a list of strings")
    threshold = _threshold(config.section("output"))
    if len(labels) < 2 or (threshold is not None and len(labels) != 2):
        raise config.error("labels", "two labels for a sigmoid, and two or more for a softmax")
    if shape != (outputs := (len(labels) if threshold is None else 1,)):
        raise CheckpointError(
            f"{config.path}: the last layer gives {list(shape)}, but {len(labels)} labels and this "
            f"`output` need {list(outputs)}"
        )
    kind: Literal["mlp", "cnn"] = "cnn" if any(x.type == "conv" for x in layers) else "mlp"
    return Description(kind, source, tuple(layers), tuple(labels), threshold)


def _threshold(output: Config) -> float | None:
    if not output.choice("type", {"sigmoid": True, "softmax": False}):
        fields.allow_only(output, "type")
        return None
    fields.allow_only(output, "type", "threshold")
    if not 0 < (threshold := fields.real(output, "threshold", 0.5)) < 1:
        raise output.error("threshold", "between 0 and 1")
    return threshold


def _table(section: Config) -> TableInput:
    fields.allow_only(section, "type", "columns")
    table = TableInput(tuple(map(_column, fields.sections(section, "columns"))))
    if len(set(table.names)) < len(table.names):
        raise section.error("columns", "columns with different names")
    return table


def _column(entry: Config) -> Column:
    name = entry.get("name")
    if not isinstance(name, str) or not name:
        raise entry.error("name", "the column's name")
    extra = entry.choice("type", {"number": "unit", "date": "day_first", "category": None})
    if extra is None:
        return _category(entry, name)
    fields.allow_only(entry, "type", "name", "mean", "std", "fill", "seen", extra)
    if (seen := fields.reals(entry, "seen", 2)) and seen[0] > seen[1]:
        raise entry.error("seen", "the least value, and then the most")
    fill = None if entry.get("fill") is None else fields.real(entry, "fill")
    mean, std = fields.real(entry, "mean", 0), entry.positive("std", 1)
    scaled, value = (name, mean, std, fill, (seen[0], seen[1]) if seen else None), entry.get(extra)
    if extra == "day_first":
        return DateColumn(*scaled, None if value is None else entry.flag(extra, False))
    if not isinstance(value, str | None):
        raise entry.error(extra, "a string")
    return NumberColumn(*scaled, value)


def _category(entry: Config, name: str) -> CategoryColumn:
    fields.allow_only(entry, "type", "name", "categories", "fill")
    categories = entry.get("categories")
    if (
        not isinstance(categories, list)
        or not all(isinstance(category, str | None) for category in categories)
        or not 0 < len(categories) == len(set(categories))
    ):
        raise entry.error("categories", "a list of different strings, and perhaps null")
    return CategoryColumn(name, tuple(categories), fields.reals(entry, "fill", len(categories)))


def _image(section: Config) -> ImageInput:
    fields.allow_only(section, "type", "shape", "resize", "filter", "mean", "std", "crop_rounding")
    channels, height, width = fields.integers(section, "shape", 3)
    exact = isinstance(section.get("resize"), list)
    image = ImageInput(
        (channels, height, width),
        fields.pair(section, "resize") if exact else section.size("resize"),
        section.one_of("filter", FILTERS),
        fields.per_channel(section, "mean", channels, 0),
        fields.per_channel(section, "std", channels, 1),
        section.one_of("crop_rounding", _ROUNDINGS, "down"),
    )
    return fields.checked_image(section, image)
