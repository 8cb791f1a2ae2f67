"""What a LoRA adapter says of the head that it may add to its base, such as a classifier."""

from pathlib import Path

from pipit_model.checkpoint.config import Config
from pipit_model.checkpoint.labels import peek_config, read_labels
from pipit_model.checkpoint.lora import Adapter
from pipit_model.checkpoint.source import ADAPTER_CONFIG_FILE, CONFIG_FILE, is_adapter
from pipit_model.checkpoint.tensors import TensorIndex

_HEADS = {"SEQ_CLS": "ForSequenceClassification", "TOKEN_CLS": "ForTokenClassification"}
_LAST_MATRICES = ("classifier.out_proj.weight", "classifier.weight", "score.weight")
_KEYS_OF_A_HEAD = ("id2label", "problem_type", "classifier_pooling", "pad_token_id")


def added_head(folder: Path) -> str:
    """The end of transformers' name for a model with the adapter's head; empty if it has none."""
    if not is_adapter(folder):
        return ""
    config = peek_config(folder, ADAPTER_CONFIG_FILE)
    mapping = config.get("auto_mapping")  # PEFT writes this when it is given no `task_type`
    name = str(mapping.get("base_model_class")) if isinstance(mapping, dict) else ""
    in_name = name[name.rfind("For") :] if name.endswith("Classification") else ""
    return _HEADS.get(str(config.get("task_type")), in_name)


def merge(adapter: Adapter, config: Config, index: TensorIndex) -> tuple[Config, TensorIndex]:
    """The base's config and tensors as if the adapter had been merged into them and saved.

    PEFT does not save the labels' names, so they come from a config.json beside the adapter.
    """
    folder = adapter.weights.parent
    config, index = adapter.apply(config, index)
    if not (head := added_head(folder)):
        return config, index
    values = {**config.values, "architectures": [config.architecture.partition("For")[0] + head]}
    shape = next((index.tensors[name].shape for name in _LAST_MATRICES if name in index), ())
    if shape and shape[0] != len(read_labels(config)):  # the base's labels are of another head
        values |= {"id2label": None, "num_labels": shape[0], "problem_type": None}
    saved = Config.read(folder / CONFIG_FILE, optional=True)
    if shape and saved.get("id2label") and shape[0] != len(read_labels(saved)):
        raise saved.error("id2label", f"{shape[0]} labels, one for each of the adapter's outputs")
    values |= {key: saved.get(key) for key in _KEYS_OF_A_HEAD if saved.get(key) is not None}
    return Config(config.path, values), index
