"""One conversation, which forgets its oldest turns when the context is full."""

import argparse
import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from pipit_client import Message, Model, PipitError, Stream, Unauthenticated
from pipit_server.cli import CommandError, remote
from pipit_server.cli.chat.messages import read_messages
from pipit_server.cli.generate import generate_options, show

_HELP = "Ctrl-C stops a reply, Alt-Enter starts a new line, /clear forgets the chat, Ctrl-D leaves."
_REPLY_TOKENS = 512  # the room that is kept for a reply, but at most a quarter of the context
_TWICE_SECONDS = 1


class _Partner(NamedTuple):
    model: Model
    stream: Callable[..., Stream]
    tokenize: Callable[[list[Message]], list[int]]


def converse(args: argparse.Namespace, local: dict[str, Any]) -> int:
    is_typed, has_failed, interrupted = sys.stdin.isatty(), False, -float("inf")
    with _partner(args, local) as partner:
        chat = _Conversation(partner, args)
        if is_typed:
            _remark(f"Talking to {partner.model.name}. {_HELP}")
        for text in filter(None, map(str.strip, read_messages(not args.no_history))):
            if text in ("/exit", "/quit", "/bye"):
                break
            try:
                chat.obey(text)
            except KeyboardInterrupt:
                # A pipe has no prompt at which to leave.
                if not is_typed and time.monotonic() < interrupted + _TWICE_SECONDS:
                    raise
                interrupted = time.monotonic()
                _remark("[stopped]")
            except PipitError as error:
                if isinstance(error, Unauthenticated):
                    raise
                _remark(f"pipit: {error}")
                has_failed = True
    return int(has_failed and not is_typed)


@contextlib.contextmanager
def _partner(args: argparse.Namespace, local: dict[str, Any]) -> Iterator[_Partner]:
    if args.source:
        from pipit_server.library import LanguageModel

        with remote.one_line_errors():
            here = LanguageModel(args.source, **local)
            yield _Partner(_one_that_chats([here.describe()]), here.stream, here.tokenize)
        return
    with remote.connected(args) as client:
        model = _one_that_chats(remote.models_named(client, args.model))
        if not args.model:  # this raises if the default is unloaded, which the list does not show
            client.tokenize([Message(role="user", content="Hi")])
        stream = partial(client.stream, model=model.name)
        yield _Partner(model, stream, lambda chat: client.tokenize(chat, model=model.name).tokens)


def _one_that_chats(models: list[Model]) -> Model:
    if model := next((model for model in models if model.chat), None):
        return model
    raise CommandError(
        f"a chat needs a chat template, and there is none for {', '.join(x.name for x in models)}. "
        "Try: pipit chat HuggingFaceTB/SmolLM2-135M-Instruct"
    )


class _Conversation:
    def __init__(self, partner: _Partner, args: argparse.Namespace) -> None:
        self._partner, self._context = partner, partner.model.context_length or 0
        self._version = partner.model.version
        self._options = generate_options(args)
        self._opening = [Message(role="system", content=args.system)] if args.system else []
        self._turns: list[Message] = []  # a user's and a reply, by turns

    def obey(self, text: str) -> None:
        if text == "/clear":
            self._turns.clear()
            _remark("[a new chat]")
        elif text in ("/help", "/?"):
            _remark(_HELP)
        else:
            self._answer(Message(role="user", content=text))

    def _answer(self, said: Message) -> None:
        """A message that gets no reply at all leaves the conversation as it was."""
        turns, texts = self._that_fit(said), list[str]()
        if dropped := (len(self._turns) - len(turns)) // 2:
            oldest = f"{dropped} oldest turns are" if dropped > 1 else "oldest turn is"
            _remark(f"[the context of {self._context} tokens is full, so the {oldest} dropped]")
        try:
            with self._partner.stream([*self._opening, *turns, said], **self._options) as stream:
                show(stream, texts)
                if stream.result().finish_reason == "length":
                    _remark("[the reply was cut at its limit]")
                if (version := stream.result().model_version) != self._version:
                    _remark(f"[{self._partner.model.name} is now another model, which wrote this]")
                    self._version = version
        finally:
            if texts:
                self._turns = [*turns, said, Message(role="assistant", content="".join(texts))]

    def _that_fit(self, said: Message) -> list[Message]:
        def tokens(turns: list[Message]) -> int:
            return len(self._partner.tokenize([*self._opening, *turns, said]))

        asked = self._options["max_tokens"]
        room = self._context - (asked or min(_REPLY_TOKENS, self._context // 4))
        if (alone := tokens([])) > self._context - (asked or 1):
            reply = f" beside a reply of {asked}" if asked else ""
            raise PipitError(
                f"the message takes {alone} tokens, which do not fit the context of "
                f"{self._context}{reply}"
            )
        turns = self._turns
        while turns and tokens(turns) > room:
            turns = turns[2:]
        return turns


def _remark(text: str) -> None:
    print(remote.one_line(text), file=sys.stderr)
