"""Opens a ViT's folder. To its users it is a classifier of pictures like any other."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from pipit_model.checkpoint.config import Config
from pipit_model.checkpoint.labels import SINGLE_LABEL, peek_config, read_labels
from pipit_model.checkpoint.parts import Parts, named_parts, refuse_unused
from pipit_model.checkpoint.source import CONFIG_FILE, PREPROCESSOR_FILE, is_adapter
from pipit_model.checkpoint.summaries import format_parts, format_shape
from pipit_model.checkpoint.tensors import AnyTensors, TensorIndex, weight_files
from pipit_model.classifiers.checkpoint import ClassifierCheckpoint
from pipit_model.classifiers.folders import resnet_inputs
from pipit_model.encoders.families import vit
from pipit_model.encoders.layout import EncoderLayout, HeadLayout

if TYPE_CHECKING:
    from pipit_model.checkpoint.hub import Snapshot


@dataclass(frozen=True)
class VitCheckpoint(ClassifierCheckpoint):
    """Its network is `body` and `head`, so `layers` is empty."""

    body: EncoderLayout
    head: HeadLayout

    _ARCHITECTURES: ClassVar[tuple[str, ...]] = ("ViTForImageClassification",)

    @staticmethod
    def recognises(folder: Path) -> bool:
        config = peek_config(folder)
        is_for_pictures = config.architecture.endswith("ForImageClassification")
        return not is_adapter(folder) and (config.get("model_type") == "vit" or is_for_pictures)

    @classmethod
    def screen(cls, folder: Path) -> None:
        config = Config.read(folder / CONFIG_FILE)
        config.one_of("model_type", ["vit", "resnet"])
        if config.architecture not in cls._ARCHITECTURES:
            raise config.error("architectures", " or ".join(cls._ARCHITECTURES))
        _describe(config, AnyTensors(config))

    @staticmethod
    def fetch_side_files(snapshot: "Snapshot", essential: bool) -> None:
        if essential:
            snapshot.fetch(PREPROCESSOR_FILE)

    @classmethod
    def open(cls, folder: Path) -> "VitCheckpoint":
        cls.screen(folder)
        config, index = Config.read(folder / CONFIG_FILE), TensorIndex.read(folder)
        body, labels = _describe(config, index), read_labels(config)
        head = HeadLayout(("cls",))
        if config.architecture != "ViTModel":
            head = vit.describe_head(config, index, body.width, len(labels))
        refuse_unused(index, named_parts(body))
        shape, settings = vit.picture_shape(config), Config.read(folder / PREPROCESSOR_FILE)
        if (image := resnet_inputs.processor(settings, shape[0], "ViT")).shape != shape:
            raise settings.error("size", f"{format_shape(shape[1:])}, as in {CONFIG_FILE}")
        threshold = 0.5 if len(labels) == 1 else None
        labels = resnet_inputs.with_opposite(labels)
        files = (config.path, settings.path, *weight_files(folder))
        return cls("vit", image, (), labels, threshold, folder, files, body, head)

    def parts(self) -> Parts:
        yield from named_parts(self.body)
        yield from named_parts(self.head.steps, "head.")

    @property
    def parameters(self) -> int:
        return sum(part.parameters for _, part in self.parts())

    def summary(self) -> list[str]:
        return [*self.interface_lines(), *format_parts(self.parts())]


class VitBody(VitCheckpoint):
    """A ViT on which a new head is to be fitted, so it may come without one."""

    _ARCHITECTURES = ("ViTForImageClassification", "ViTModel")


def _describe(config: Config, index: TensorIndex) -> EncoderLayout:
    for key in ("quantization_config", "pruned_heads", "auto_map"):
        config.refuse(key)
    config.one_of("problem_type", [SINGLE_LABEL], SINGLE_LABEL)
    return vit.describe(config, index)
