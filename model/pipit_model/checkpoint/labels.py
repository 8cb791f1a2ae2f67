"""What a config.json says about a classifier's labels, whatever kind of network it has."""

from pathlib import Path

from pipit_model.checkpoint.config import Config
from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.checkpoint.source import CONFIG_FILE

PROVENANCE_KEY = "pipit_training"  # marks a pretrained model whose head `pipit train` fitted
SINGLE_LABEL = "single_label_classification"  # the usual `problem_type`


def peek_config(folder: Path, name: str = CONFIG_FILE) -> Config:
    """For telling a model's kind. A missing or broken file is empty; opening it says why."""
    try:
        return Config.read(folder / name)
    except CheckpointError:
        return Config(folder / name, {})


def read_labels(config: Config, key: str = "id2label") -> tuple[str, ...]:
    """Without names, the labels are transformers' LABEL_0, LABEL_1 and so on."""
    if not (value := config.get(key)):
        if (count := config.size("num_labels", 2)) > 1_000_000:
            raise config.error("num_labels", "at most a million")
        return tuple(f"LABEL_{number}" for number in range(count))
    if isinstance(value, dict):
        value = [value.get(str(number)) for number in range(len(value))]
    if not isinstance(value, list) or not all(isinstance(name, str | int) for name in value):
        raise config.error(key, 'a list of labels, or labels keyed "0", "1" and so on')
    readable = config.section("label_descriptions")
    return tuple(str(readable.get(str(name), name)) for name in value)
