"""Opens a ViT's folder. To its users it is a classifier of pictures like any other."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Self

from pipit_model.checkpoint.config import Config
from pipit_model.checkpoint.hub import Snapshot
from pipit_model.checkpoint.labels import SINGLE_LABEL, peek_config, read_labels
from pipit_model.checkpoint.lora import Adapter
from pipit_model.checkpoint.parts import Parts, named_parts, refuse_unused
from pipit_model.checkpoint.source import CONFIG_FILE, PREPROCESSOR_FILE, is_adapter
from pipit_model.checkpoint.summaries import format_parts, format_shape
from pipit_model.checkpoint.tensors import AnyTensors, TensorIndex, weight_files
from pipit_model.classifiers.checkpoint import ClassifierCheckpoint
from pipit_model.classifiers.folders import resnet_inputs
from pipit_model.encoders import adapters
from pipit_model.encoders.families import vit
from pipit_model.encoders.layout import EncoderLayout, HeadLayout

_CLASSIFIES = "ForImageClassification"


@dataclass(frozen=True)
class VitCheckpoint(ClassifierCheckpoint):
    """Its network is `body` and `head`, so `layers` is empty."""

    body: EncoderLayout
    head: HeadLayout

    _ARCHITECTURES: ClassVar[tuple[str, ...]] = ("ViTForImageClassification",)

    @staticmethod
    def recognises(folder: Path) -> bool:
        if is_adapter(folder):
            return adapters.added_head(folder) == _CLASSIFIES
        config = peek_config(folder)
        return config.get("model_type") == "vit" or config.architecture.endswith(_CLASSIFIES)

    @classmethod
    def screen(cls, folder: Path) -> None:
        if Adapter.find(folder):
            return
        config = Config.read(folder / CONFIG_FILE)
        config.one_of("model_type", ["vit", "resnet"])
        if config.architecture not in cls._ARCHITECTURES:
            raise config.error("architectures", " or ".join(cls._ARCHITECTURES))
        _describe(config, AnyTensors(config))

    @staticmethod
    def fetch_side_files(snapshot: Snapshot, essential: bool) -> None:
        if essential:
            snapshot.fetch(CONFIG_FILE)  # beside an adapter, it names the labels
            snapshot.fetch(PREPROCESSOR_FILE)

    @classmethod
    def open(cls, folder: Path, other_base: str | None = None) -> Self:
        """`folder` holds a model, or a LoRA adapter of the base that it names or of another."""
        adapter = Adapter.find(folder, other_base)
        base = adapter.locate_base(lambda _: VitBody) if adapter else folder
        (VitBody if adapter and adapters.added_head(folder) else cls).screen(base)
        config, index = Config.read(base / CONFIG_FILE), TensorIndex.read(base)
        if adapter:
            config, index = adapters.merge(adapter, config, index)
        body, labels = _describe(config, index), read_labels(config)
        head = HeadLayout(("cls",))
        if config.architecture != "ViTModel":
            head = vit.describe_head(config, index, body.width, len(labels))
        refuse_unused(index, named_parts(body))
        nearest = folder if (folder / PREPROCESSOR_FILE).exists() else base
        shape, settings = vit.picture_shape(config), Config.read(nearest / PREPROCESSOR_FILE)
        if (image := resnet_inputs.processor(settings, shape[0], "ViT")).shape != shape:
            raise settings.error("size", f"{format_shape(shape[1:])}, as in {CONFIG_FILE}")
        threshold = 0.5 if len(labels) == 1 else None
        labels = resnet_inputs.with_opposite(labels)
        files = (
            config.path,
            settings.path,
            *weight_files(base),
            *(adapter.files if adapter else ()),
        )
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
    config.refuse("quantization_config", "pruned_heads", "auto_map")
    config.one_of("problem_type", [SINGLE_LABEL], SINGLE_LABEL)
    return vit.describe(config, index)
