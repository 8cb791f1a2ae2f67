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

Classify = Callable[..., list[Classification]]


class Target(NamedTuple):
    model: Model
    classify: Classify  # a bad item gets an error

    @property
    def takes_texts(self) -> bool:
        return self.model.kind in ("text-classifier", "token-classifier", "reranker")

    @property
    def finds_entities(self) -> bool:
        return self.model.kind == "token-classifier"


def _on_server(model: Model, classify: Classify, *, is_named: bool) -> Classify:
    """Calls one version of one model, however many requests a job takes."""

    def classify_there(items: list[Any]) -> list[Classification]:
        nonlocal is_named
        if not is_named:  # the list of models does not show a default that has gone or changed
            with contextlib.suppress(InvalidRequest):
                if (default := classify(items[:1])[0].model) != model.name:
                    raise CommandError(f"this input's default model is {default}: give --model")
            is_named = True
        results = classify(items, model=model.name)
        answered = results[0].model, results[0].model_version
        remote.require_same_model((model.name, model.version), answered)
        return results

    return classify_there


@contextlib.contextmanager
def open_targets(args: argparse.Namespace) -> Iterator[list[Target]]:
    """In the order in which one is chosen."""
    options = {"top_k": args.top_k, "logits": args.logits, "on_error": "skip"}

    def method(model: Model, caller: Any) -> Classify:
        if model.context_length:
            return partial(caller.classify_texts, truncate=args.truncate, **options)
        return partial(caller.classify, **options)

    if not args.local:
        with remote.connected(args) as client:
            models = remote.models_named(client, args.model)
            models.sort(key=lambda model: model.kind == "reranker")
            yield [
                Target(model, _on_server(model, method(model, client), is_named=bool(args.model)))
                for model in models
            ]
        return
    with remote.one_line_errors():
        if not (runner := kind_of(locate(args.local, checkpoint_type)).classifier):
            raise CommandError(f"{args.local} does not classify")
        local = resolve_name(runner)(args.local)
        yield [Target(model := local.describe(), method(model, local))]
