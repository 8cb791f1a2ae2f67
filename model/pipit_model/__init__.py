"""Models as tensors: checkpoints, the decoder, sampling and kernels.

Importing this package does not import torch, because the server's front end reads checkpoints
and tokenizes without it.
"""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pipit_model.classifiers.export.writing import export_classifier

__all__ = ["export_classifier"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return resolve_name(f"pipit_model.classifiers.export.writing:{name}")
