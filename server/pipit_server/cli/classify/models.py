"""The models that `pipit classify` can call: a server's, or one in this process."""

import argparse
import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from pkgutil import resolve_name
from typing import Any, NamedTuple

from pipit_client import Classification, InvalidRequest, Model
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


class _OnServer:
    """Calls one version of one model, however many requests a job takes."""

    def __init__(
        self, model: Model, classify: Callable[..., list[Classification]], *, is_named: bool
    ) -> None:
        self._model, self._classify, self._may_be_a_stand_in = model, classify, not is_named

    def __call__(self, items: list[Any]) -> list[Classification]:
        name, version = self._model.name, self._model.version
        if self._may_be_a_stand_in:
            # The list of models does not show that the default is unloaded, but this raises then.
            with contextlib.suppress(InvalidRequest):
                self._classify(items[:1])
            self._may_be_a_stand_in = False
        results = self._classify(items, model=name)
        remote.require_same_model((name, version), (results[0].model, results[0].model_version))
        return results


@contextlib.contextmanager
def open_targets(args: argparse.Namespace) -> Iterator[list[Target]]:
    """In the order in which one is chosen."""
    options = {"top_k": args.top_k, "logits": args.logits, "on_error": "skip"}

    def method(model: Model, caller: Any) -> Callable[..., list[Classification]]:
        if model.context_length:
            return partial(caller.classify_texts, truncate=args.truncate, **options)
        return partial(caller.classify, **options)

    if not args.local:
        with remote.connected(args) as client:
            models = remote.models_named(client, args.model)
            models.sort(key=lambda model: model.kind == "reranker")
            yield [
                Target(model, _OnServer(model, method(model, client), is_named=bool(args.model)))
                for model in models
            ]
        return
    with remote.one_line_errors():
        if not (runner := kind_of(locate(args.local, checkpoint_type)).classifier):
            raise CommandError(f"{args.local} does not classify")
        local = resolve_name(runner)(args.local)
        yield [Target(model := local.describe(), method(model, local))]
