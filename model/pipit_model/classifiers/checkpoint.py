"""Opens a classifier's folder, and checks all of it before any weight is loaded."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pipit_model.checkpoint.config import Config
from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.checkpoint.source import CONFIG_FILE, PREPROCESSOR_FILE, is_adapter
from pipit_model.checkpoint.tensors import TensorIndex, fingerprint, weight_files
from pipit_model.classifiers import folder_format, resnet
from pipit_model.classifiers.description import Description
from pipit_model.classifiers.scores import Scores, sigmoid_scores, softmax_scores


@dataclass(frozen=True)
class ClassifierCheckpoint(Description):
    folder: Path
    files: tuple[Path, ...]  # all that decides the answers

    @classmethod
    def open(cls, folder: Path) -> "ClassifierCheckpoint":
        if not folder.is_dir():
            raise CheckpointError(f"{folder} is not a folder")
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

    def version(self) -> str:
        """Identifies the weights. For a folder outside the hub's cache, this reads them all."""
        return fingerprint(self.files)

    def score(self, logits: NDArray[np.float32]) -> Scores:
        """Logits [N, outputs] as a score for each label, and each item's winner."""
        if self.threshold is None:
            return softmax_scores(logits)
        return sigmoid_scores(logits, self.threshold)


def is_classifier(folder: Path) -> bool:
    """Whether the folder is meant as a classifier. `open` says what is wrong with it."""
    if is_adapter(folder):
        return False
    try:
        config = Config.read(folder / CONFIG_FILE, optional=True)
        if _names_a_classifier(config):
            return True
        if "model_type" in config.values or not folder.is_dir():
            return False
    except CheckpointError:
        return False
    try:
        return resnet.state_dict_prefix(TensorIndex.read(folder)) is not None
    except CheckpointError:
        # Bare weights can only be a state dict, whose fault matters more than a missing config.
        return not config.path.exists() and any(
            path.suffix in (".safetensors", ".pt", ".pth") for path in folder.iterdir()
        )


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
