"""Opens a pretrained model, and writes a copy of it with a new head.

The copy keeps the layout of the library that the model came from, so that library can load it.
"""

import json
import shutil
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from pipit_model.checkpoint.config import Config
from pipit_model.checkpoint.labels import PROVENANCE_KEY
from pipit_model.checkpoint.source import (
    CONFIG_FILE,
    MODULES_FILE,
    PREPROCESSOR_FILE,
    is_adapter,
    locate,
)
from pipit_model.checkpoint.tensors import INDEX_FILE, WEIGHTS_FILE, TensorIndex, weight_files
from pipit_model.classifiers.checkpoint import ClassifierCheckpoint
from pipit_model.classifiers.export.destination import staged_folder
from pipit_model.encoders.checkpoint import EncoderCheckpoint
from pipit_model.encoders.vit_checkpoint import VitBody, VitCheckpoint
from pipit_model.text.tokenizer.tokenizer import TOKENIZER_FILES
from pipit_model.training.head import FittedHead
from pipit_model.training.recipe import TrainingError

_MODULES = "sentence_transformers.models"
# These keys of the config describe the old head, so the copy must not keep them.
_OUTDATED = ("label_names", "label_descriptions", "labels", "num_labels", "problem_type")


def open_picture_model(source: str) -> ClassifierCheckpoint:
    base: ClassifierCheckpoint = _open(source, "a ResNet or a ViT", ClassifierCheckpoint, VitBody)
    if base.kind not in ("resnet", "vit"):
        raise TrainingError(f"{source} is not a ResNet or a ViT")
    return base


def open_text_model(source: str) -> EncoderCheckpoint:
    wanted = "an embedding model or a plain text encoder"
    base: EncoderCheckpoint = _open(source, wanted, EncoderCheckpoint)
    if base.labels:
        raise TrainingError(f"{source} is a {base.kind} already: start from {wanted}")
    return base


def _open(source: str, wanted: str, *kinds: Any) -> Any:
    def kind_of(folder: Path) -> Any:
        for kind in kinds:
            if kind.recognises(folder) and not is_adapter(folder):
                return kind
        raise TrainingError(f"{source} is not {wanted}")

    return kind_of(folder := locate(source, kind_of)).open(folder)


def write_with_head(
    base: ClassifierCheckpoint | EncoderCheckpoint,
    head: FittedHead,
    labels: list[str],
    folder: Path,
    provenance: dict[str, Any],
    overwrite: bool,
) -> None:
    with staged_folder(folder, overwrite) as staged:
        if isinstance(base, EncoderCheckpoint):
            config = _copy_text_model(base, head, staged)
        else:
            config = _copy_picture_model(base, head, labels, staged)
        files = {path.relative_to(staged).as_posix() for path in staged.rglob("*")} | {CONFIG_FILE}
        config |= {
            "id2label": dict(enumerate(labels)),
            "label2id": {label: number for number, label in enumerate(labels)},
            PROVENANCE_KEY: provenance | {"files": sorted(files)},
        }
        _write_json(staged / CONFIG_FILE, config)
        (VitCheckpoint if isinstance(base, VitBody) else type(base)).open(staged)


def _copy_picture_model(
    base: ClassifierCheckpoint, head: FittedHead, labels: list[str], folder: Path
) -> dict[str, Any]:
    config, stored = _config_without_head(base.folder), TensorIndex.read(base.folder).tensors
    if isinstance(base, VitBody):
        name, config["architectures"] = "classifier", ["ViTForImageClassification"]
        bare = {key.removeprefix("vit."): tensor for key, tensor in stored.items()}
        stored = {f"vit.{key}": bare[key] for key in bare if not key.startswith(("pooler.", name))}
    else:
        name = base.layers[-1].tensors[0].name.removesuffix(".weight")
    if "architecture" in config:  # timm's
        config |= {"num_classes": len(labels), "label_names": labels}
    files = {path: safetensors.torch.load_file(path) for path in weight_files(base.folder)}
    tensors = {key: files[tensor.path][tensor.name] for key, tensor in stored.items()}
    _write_tensors(folder, tensors | {f"{name}.weight": head.weight, f"{name}.bias": head.bias})
    if (base.folder / PREPROCESSOR_FILE).exists():
        shutil.copyfile(base.folder / PREPROCESSOR_FILE, folder / PREPROCESSOR_FILE)
    return config


def _copy_text_model(base: EncoderCheckpoint, head: FittedHead, folder: Path) -> dict[str, Any]:
    """As a chain of sentence-transformers' modules, with the body at the top."""
    body, modules = base.chain.body_folder, [("Transformer", "")]
    module_folders = {path for _, path in base.chain.modules}
    side_files = (body / name for name in (*TOKENIZER_FILES, "vocab.txt", INDEX_FILE))
    for path in (*base.files, *side_files):
        if path.exists():
            place = folder / (path.parent.name if path.parent in module_folders else "")
            place.mkdir(exist_ok=True)
            shutil.copyfile(path, place / path.name)
    modules += [(kind, path.name) for kind, path in base.chain.modules]
    outputs, width = head.weight.shape
    if not base.chain.modules:
        modules.append(("Pooling", "1_Pooling"))
        pooling = {"word_embedding_dimension": width, "pooling_mode_mean_tokens": True}
        _write_json(folder / "1_Pooling" / CONFIG_FILE, pooling)
    modules.append(("Dense", last := f"{len(modules)}_Head"))
    dense = {
        "in_features": width,
        "out_features": outputs,
        "activation_function": "torch.nn.modules.linear.Identity",
        "module_output_name": "scores",
    }
    _write_json(folder / last / CONFIG_FILE, dense)
    _write_tensors(folder / last, {"linear.weight": head.weight, "linear.bias": head.bias})
    listed = [
        {"idx": number, "name": str(number), "path": path, "type": f"{_MODULES}.{kind}"}
        for number, (kind, path) in enumerate(modules)
    ]
    _write_json(folder / MODULES_FILE, listed)
    return _config_without_head(body)


def _config_without_head(folder: Path) -> dict[str, Any]:
    values = Config.read(folder / CONFIG_FILE, optional=True).values
    return {key: value for key, value in values.items() if key not in _OUTDATED}


def _write_json(path: Path, value: object) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="ascii")


def _write_tensors(folder: Path, tensors: dict[str, Tensor]) -> None:
    plain = {name: tensor.contiguous() for name, tensor in tensors.items()}
    (folder / WEIGHTS_FILE).write_bytes(safetensors.torch.save(plain, {"format": "pt"}))
