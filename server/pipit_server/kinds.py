"""The kinds of model. Nothing else in the service, the worker or the commands tells them apart."""

from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple

from pipit_model.checkpoint.lora import Adapter
from pipit_model.checkpoint.source import Checkpoint, is_adapter, locate


class Kind(NamedTuple):
    """Its parts are named, not imported, so that the front end never imports an engine."""

    checkpoint: str  # a Checkpoint, which recognises and reads its files
    served: str  # a ServedModel, whose methods are the tasks that it answers
    engine: str  # a function for the worker, from the served model's recipe to its engine
    classifier: str = ""  # the library's class for `pipit classify --local`, if it can classify


# The first that recognises a folder gets it.
KINDS = (
    Kind(
        "pipit_model.encoders.checkpoint:EncoderCheckpoint",
        "pipit_server.service.embed.served:ServedEncoder",
        "pipit_server.engine.batch.loading:load_encoder_engine",
        "pipit_server.library:Encoder",
    ),
    Kind(
        "pipit_model.classifiers.checkpoint:ClassifierCheckpoint",
        "pipit_server.service.classify.served:ServedClassifier",
        "pipit_server.engine.batch.loading:load_classifier_engine",
        "pipit_server.library:Classifier",
    ),
    Kind(
        "pipit_model.encoders.vit_checkpoint:VitCheckpoint",
        "pipit_server.service.classify.served:ServedClassifier",
        "pipit_server.engine.batch.loading:load_encoder_engine",
        "pipit_server.library:Classifier",
    ),
    Kind(
        "pipit_model.decoders.checkpoint:DecoderCheckpoint",
        "pipit_server.service.generate.served:ServedDecoder",
        "pipit_server.engine.loading:load",
    ),
)


def kind_of(folder: Path, other_base: str | None = None) -> Kind:
    """An adapter whose files do not tell its kind is of the same kind as its base."""
    kind = _first_to_recognise(folder)
    adapter = Adapter.find(folder, other_base) if kind is KINDS[-1] else None
    if adapter is None or adapter.config.get("task_type") == "CAUSAL_LM":
        return kind
    base = adapter.locate_base(lambda base: resolve_name(_first_to_recognise(base).checkpoint))
    return _first_to_recognise(base)


def _first_to_recognise(folder: Path) -> Kind:
    return next(kind for kind in KINDS if resolve_name(kind.checkpoint).recognises(folder))


def checkpoint_type(folder: Path, other_base: str | None = None) -> type[Checkpoint]:
    found: type[Checkpoint] = resolve_name(kind_of(folder, other_base).checkpoint)
    return found


def open_checkpoint(source: str, other_base: str | None = None) -> tuple[Kind, Checkpoint]:
    """`source` is a folder or a hub id, which is downloaded if need be.

    If it is an adapter, `other_base` takes the place of the base that it names.
    """
    folder = locate(source, partial(checkpoint_type, other_base=other_base))
    kind = kind_of(folder, other_base)
    arguments = (folder, other_base) if is_adapter(folder) else (folder,)
    return kind, resolve_name(kind.checkpoint).open(*arguments)
