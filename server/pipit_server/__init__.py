"""The server: an engine in a worker process, behind REST and gRPC front ends.

The classes in `__all__` run the same engines in your own process. They are the whole Python API.
"""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pipit_server.library import Classifier, Encoder, LanguageModel

__all__ = ["Classifier", "Encoder", "LanguageModel"]


def __getattr__(name: str) -> object:
    """Late, because the library imports the engines, which the server's front end does not need."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return resolve_name(f"pipit_server.library:{name}")
