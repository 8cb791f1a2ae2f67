"""Models as tensors: checkpoints, the decoder, sampling and kernels.

Importing this package does not import torch, because the server's front end reads checkpoints
and tokenizes without it.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pipit_model.classifiers.export import export_classifier
else:

    def __getattr__(name: str) -> object:
        if name != "export_classifier":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from pipit_model.classifiers.export import export_classifier

        return export_classifier


__all__ = ["export_classifier"]
