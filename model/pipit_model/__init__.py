"""Models as arrays: checkpoints, the decoder, sampling and kernels.

Only a GPU, the reference kernels, training and export need torch, and nothing else imports it.
"""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pipit_model.classifiers.export.writing import export_classifier

__all__ = ["export_classifier"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from pipit_model.extras import has_torch, missing_torch

    if not has_torch():
        raise ImportError(missing_torch(name), name="torch")
    return resolve_name(f"pipit_model.classifiers.export.writing:{name}")
