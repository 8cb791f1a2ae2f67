"""What each reader of a classifier's folder produces."""

from dataclasses import dataclass
from typing import Literal

from pipit_model.classifiers.layers import Layer
from pipit_model.inputs.pictures import ImageInput
from pipit_model.inputs.tables import TableInput


@dataclass(frozen=True)
class Description:
    kind: Literal["mlp", "cnn", "resnet", "vit"]
    input: TableInput | ImageInput
    layers: tuple[Layer, ...]
    labels: tuple[str, ...]
    threshold: float | None  # of a single sigmoid output; None means softmax
