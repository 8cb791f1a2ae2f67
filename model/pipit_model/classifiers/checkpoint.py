"""Opens a classifier's folder, and checks all of it before any weight is loaded."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pipit_model.checkpoint.config import Config
from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.checkpoint.hub import Snapshot
from pipit_model.checkpoint.labels import peek_config
from pipit_model.checkpoint.source import CONFIG_FILE, PREPROCESSOR_FILE, is_adapter
from pipit_model.checkpoint.summaries import format_memory, format_shape, format_some, format_table
from pipit_model.checkpoint.tensors import TensorIndex, weight_files
from pipit_model.classifiers.folders import folder_format, resnet
from pipit_model.classifiers.layers import Activation, Description, Pool, find_shapes
from pipit_model.classifiers.scores import LabelScores, sigmoid_scores, softmax_scores
from pipit_model.classifiers.table_input import TableInput


@dataclass(frozen=True)
class ClassifierCheckpoint(Description):
    folder: Path
    files: tuple[Path, ...]  # every file that the answers depend on

    @staticmethod
    def recognises(folder: Path) -> bool:
        config = peek_config(folder)
        if is_adapter(folder) or (config.path.exists() and not config.values):
            return False
        if config.get("model_type") or config.get("vocab_size") or _names_a_classifier(config):
            return _names_a_classifier(config)
        try:
            return resnet.state_dict_prefix(TensorIndex.read(folder)) is not None
        except CheckpointError:
            # Only a state dict needs no `model_type`. Its weights are at fault, or yet to come.
            suffixes = {path.suffix for path in folder.glob("*")}
            return config.path.exists() or bool(suffixes & {".safetensors", ".pt", ".pth"})

    @staticmethod
    def screen(folder: Path) -> None:
        resnet.plan(Config.read(folder / CONFIG_FILE), TensorIndex(folder, {}))

    @staticmethod
    def fetch_side_files(snapshot: Snapshot, essential: bool) -> None:
        config = Config.read(snapshot.folder / CONFIG_FILE, optional=True)
        # timm and Pipit keep the preprocessing in the config.
        is_described = {"pretrained_cfg", "architecture", "format"} & config.values.keys()
        if essential and config.path.exists() and not is_described:
            snapshot.fetch(PREPROCESSOR_FILE)

    @classmethod
    def open(cls, folder: Path) -> "ClassifierCheckpoint":
        index = TensorIndex.read(folder)
        # Only a torchvision state dict explains itself without a config.
        is_state_dict = resnet.state_dict_prefix(index) is not None
        config = Config.read(folder / CONFIG_FILE, optional=is_state_dict)
        if config.get("format") == folder_format.FORMAT:
            description = folder_format.describe(config, index)
        elif is_state_dict or _names_a_classifier(config):
            description = resnet.describe(config, index)
        else:
            raise config.error("model_type", "resnet, unless Pipit wrote the folder")
        _refuse_unused(index, description)
        settings = [path for path in (config.path, folder / PREPROCESSOR_FILE) if path.exists()]
        return cls(**vars(description), folder=folder, files=(*settings, *weight_files(folder)))

    @property
    def parameters(self) -> int:
        return sum(layer.parameters for layer in self.layers)

    @property
    def outputs(self) -> int:
        """How many logits an item gets."""
        return len(self.labels) if self.threshold is None else 1

    def score(self, logits: NDArray[np.float32]) -> LabelScores:
        """Logits [N, outputs] as a score for each label, and each item's winner."""
        if self.threshold is None:
            return softmax_scores(logits)
        return sigmoid_scores(logits, self.threshold)

    def summary(self) -> list[str]:
        shapes = find_shapes(self.layers, self.input.shape)
        rows = [["layer", "type", "weight", "output", "parameters"]]
        for number, layer in enumerate(self.layers):
            kind = layer.function if isinstance(layer, Activation) else layer.type.replace("_", " ")
            if isinstance(layer, Pool):
                kind = kind.replace("pool", f"{layer.reduce} pool")
            if layer.inputs:
                kind += f" of {', '.join(map(str, layer.inputs))}"
            name, shape = f"layers.{number}", shapes[number]
            weight = format_shape(layer.tensors[0].shape) if layer.tensors else ""
            rows.append([name, kind, weight, format_shape(shape), f"{layer.parameters:,}"])
        return [
            *self.interface_lines(),
            *format_table([*rows, ["total", "", "", "", f"{self.parameters:,}"]]),
            *format_memory(self.parameters),
        ]

    def interface_lines(self) -> list[str]:
        if isinstance(source := self.input, TableInput):
            takes = f"{len(source.names)} columns: {format_some(source.names)}"
        else:
            takes = f"pictures, as {format_shape(source.shape)}"
        threshold = self.threshold
        return [
            f"{self.kind} classifier",
            f"input: {takes}",
            f"output: {'softmax' if threshold is None else f'sigmoid above {threshold}'}, "
            f"{len(self.labels)} labels: {format_some(self.labels)}",
        ]


def _names_a_classifier(config: Config) -> bool:
    return (
        config.get("format") == folder_format.FORMAT
        or config.get("model_type") == "resnet"
        or "pretrained_cfg" in config.values
    )


def _refuse_unused(index: TensorIndex, description: Description) -> None:
    """A weight that we would skip means that we would compute some other model."""
    used = {tensor.name for layer in description.layers for tensor in layer.tensors}
    for name, tensor in index.tensors.items():
        if name not in used and not name.endswith(".num_batches_tracked"):
            raise CheckpointError(
                f"{tensor.path} holds `{name}`, which this {description.kind} has no place for"
            )
