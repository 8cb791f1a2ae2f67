"""The models that `pipit classify` can call: a server's, or one in this process."""

import argparse
import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from pkgutil import resolve_name
from typing import Any, NamedTuple

from pipit_client import Classification, Model
from pipit_model.checkpoint.source import locate
from pipit_server.cli import CommandError, remote
from pipit_server.kinds import checkpoint_type, kind_of


class Target(NamedTuple):
    model: Model
    classify: Callable[[list[Any]], list[Classification]]  # a bad item gets an error

    @property
    def takes_texts(self) -> bool:
        return self.model.kind in ("text-classifier", "token-classifier", "reranker")

    @property
    def finds_entities(self) -> bool:
        return self.model.kind == "token-classifier"


@contextlib.contextmanager
def open_targets(args: argparse.Namespace) -> Iterator[list[Target]]:
    """In the order in which one is chosen."""
    options = {"top_k": args.top_k, "logits": args.logits, "on_error": "skip"}

    def target(model: Model, caller: Any, /, **how: object) -> Target:
        if model.context_length:
            texts = partial(caller.classify_texts, truncate=args.truncate)
            return Target(model, partial(texts, **options, **how))
        return Target(model, partial(caller.classify, **options, **how))

    if not args.local:
        with remote.connected(args) as client:
            models = remote.models_named(client, args.model)
            models.sort(key=lambda model: model.kind == "reranker")
            yield [target(model, client, model=model.name) for model in models]
        return
    with remote.one_line_errors():
        if not (runner := kind_of(locate(args.local, checkpoint_type)).classifier):
            raise CommandError(f"{args.local} does not classify")
        local = resolve_name(runner)(args.local)
        yield [target(local.describe(), local)]
