"""The models that `pipit classify` can call: a server's, or one in this process."""

import argparse
import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from pipit_client import Classification, Model
from pipit_server.cli import remote


class Target(NamedTuple):
    model: Model
    classify: Callable[[list[Any]], list[Classification]]  # a bad item gets an error

    @property
    def takes_texts(self) -> bool:
        return self.model.kind in ("text-classifier", "reranker")


@contextlib.contextmanager
def open_targets(args: argparse.Namespace) -> Iterator[list[Target]]:
    """In the order in which one is chosen."""
    options = {"top_k": 0 if args.out else args.top_k, "logits": args.logits, "on_error": "skip"}
    text_options = options | {"truncate": args.truncate}
    if args.local:
        with remote.one_line_errors():
            yield [_local(args.local, options, text_options)]
        return
    with remote.connected(args) as client:
        named = remote.models_named(client, args.model)
        named.sort(key=lambda own: own.kind == "reranker")
        methods: list[Any] = [
            partial(client.classify, **options),
            partial(client.classify_texts, **text_options),
        ]
        yield [
            Target(own, partial(methods[bool(own.context_length)], model=own.name)) for own in named
        ]


def _local(source: str, options: dict[str, Any], text_options: dict[str, Any]) -> Target:
    from pipit_model.encoders.checkpoint import EncoderCheckpoint
    from pipit_server.kinds import open_checkpoint
    from pipit_server.library import Classifier, Encoder

    if isinstance(open_checkpoint(source)[1], EncoderCheckpoint):
        encoder = Encoder(source)
        return Target(
            encoder.describe(), partial(encoder.classify_texts, progress=False, **text_options)
        )
    classifier = Classifier(source)
    return Target(classifier.describe(), partial(classifier.classify, **options))
