"""What can be said of a model whether or not it is loaded."""

import time
from functools import partial
from pkgutil import resolve_name
from typing import Any, NamedTuple

from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.checkpoint.offline import without_downloads
from pipit_model.checkpoint.source import Checkpoint, screen_cached
from pipit_model.checkpoint.tensors import fingerprint
from pipit_server.config.settings import ModelSettings
from pipit_server.kinds import Kind, checkpoint_type, open_checkpoint
from pipit_server.service.served_model import AnyModel


class Listing(NamedTuple):
    settings: ModelSettings
    served: type[AnyModel]
    checkpoint: Checkpoint
    version: str
    outline: dict[str, Any]  # the part of /info that needs no loading
    created: int  # Unix time
    is_on_demand: bool
    # These three are for a model that is loaded.
    model: AnyModel | None = None
    memory_bytes: int = 0
    expires_at: float | None = None  # Unix time, or None if no idle time ends it

    @property
    def name(self) -> str:
        return self.settings.name

    @property
    def kind(self) -> str:
        return str(self.outline["kind"])

    @property
    def context_length(self) -> int | None:
        """Once the model is loaded, its KV cache or its tokenizer may allow less."""
        length = getattr(self.model, "context_length", None)
        return length or self.outline.get("context_length")

    @property
    def file_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.checkpoint.files if file.exists())

    def describe(self) -> dict[str, Any]:
        """For /info."""
        if self.model:
            return self.model.describe() | {"on_demand": self.is_on_demand}
        return {
            "name": self.name,
            "source": self.settings.source,
            "version": self.version,
            "parameters": self.checkpoint.parameters,
            "dtype": self.settings.dtype,
            **self.outline,
            "loaded": False,
            "on_demand": True,
        }


def list_downloaded(settings: ModelSettings) -> tuple[Kind, Listing]:
    """Reads its configs and the headers of its weights."""
    with without_downloads():
        try:
            kind, checkpoint = open_checkpoint(settings.source, settings.base)
        except CheckpointError:  # which may advise a download in vain
            screen_cached(settings.source, partial(checkpoint_type, other_base=settings.base))
            raise
    served: type[AnyModel] = resolve_name(kind.served)
    version = fingerprint(checkpoint.files, remembers=not settings.no_weight_cache)
    facts = version, served.outline(settings, checkpoint), int(time.time())
    return kind, Listing(settings, served, checkpoint, *facts, is_on_demand=True)
