"""What the commands that call a running server have in common."""

import argparse
import contextlib
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from pipit_server.cli import CommandError

if TYPE_CHECKING:
    from pipit_client import Client, Model

_DEFAULT_URL = "http://127.0.0.1:8000"
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def add_server_flags(parser: argparse.ArgumentParser, *, has_json: bool = True) -> None:
    if has_json:
        parser.add_argument("--json", action="store_true", help="print JSON, for scripts")
    add = parser.add_argument_group("reaching the server").add_argument
    add("--url", help=f"http(s):// or grpc(s):// (default: $PIPIT_URL, or {_DEFAULT_URL})")
    add("--api-key", metavar="KEY", help="default: the first in $PIPIT_API_KEY")
    add("--timeout", type=float, default=600, metavar="SECONDS", help="default: %(default)s")
    add("--tls-ca", metavar="FILE", help="the authority that signed the server's certificate")
    add("--tls-cert", metavar="FILE", help="our certificate, if the server asks for one")
    add("--tls-key", metavar="FILE", help="its key")


def add_model_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", metavar="NAME", help="default: the first that takes the input")


def models_named(client: "Client", name: str | None) -> "list[Model]":
    """The models with this name or source, or all that can be a default if no name is given."""
    models = client.models()
    if name is None:
        if staying := [model for model in models if not model.on_demand]:
            return staying
        lack = "default model: give --model" if models else "model"
        raise CommandError(f"the server has no {lack}")
    if named := [model for model in models if name in (model.name, model.source)]:
        return named
    if len(named := [model for model in models if model.name.partition("/")[2] == name]) == 1:
        return named
    loaded = ", ".join(model.name for model in models) or "none"
    raise CommandError(one_line(f"no model is named {name!r}; loaded: {loaded}"))


def require_same_model(first: tuple[str, str], now: tuple[str, str]) -> None:
    """Each is a name and a version, since a job of many requests must not mix two models."""
    if now != first:
        raise CommandError(
            f"{first[0]} was replaced while this ran, and the rest would come from another model: "
            "run it again"
        )


def key_from_environment() -> str:
    """`pipit serve` reads the same variable, where it may list several keys."""
    return os.environ.get("PIPIT_API_KEY", "").partition(",")[0].strip()


@contextlib.contextmanager
def connected(args: argparse.Namespace, *, as_admin: bool = False) -> Iterator["Client"]:
    """Whatever goes wrong inside becomes one line."""
    from pipit_client import Client, ConnectionFailed, Unauthenticated

    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # it would log what we report anyway
    key = args.api_key or key_from_environment()
    with one_line_errors():
        try:
            with Client(
                args.url or os.environ.get("PIPIT_URL") or _DEFAULT_URL,
                api_key=key,
                timeout=args.timeout,
                tls_ca=args.tls_ca,
                tls_cert=args.tls_cert,
                tls_key=args.tls_key,
            ) as client:
                yield client
        except ConnectionFailed as error:
            raise CommandError(f"{one_line(str(error))}; is `pipit serve` running there?") from None
        except Unauthenticated:
            if as_admin:
                raise CommandError(
                    "changing models needs the admin key: give it as --admin-key KEY"
                ) from None
            cause = "the API key is not valid" if key else "this server needs an API key"
            raise CommandError(f"{cause}: give it as --api-key KEY") from None


@contextlib.contextmanager
def one_line_errors() -> Iterator[None]:
    from pipit_client import PipitError

    try:
        yield
    except (PipitError, ValueError) as error:
        raise CommandError(one_line(str(error))) from None
    except BrokenPipeError:
        raise
    except OSError as error:
        cause = f"cannot read {error.filename}: {error.strerror}" if error.filename else str(error)
        raise CommandError(cause) from None


def read_text(argument: str | None, what: str) -> str:
    """The argument, or else standard input without the newline that `echo` adds."""
    if argument not in (None, "-"):
        return str(argument)
    if argument is None and sys.stdin.isatty():
        raise CommandError(f"give {what} as an argument, or on standard input")
    data = sys.stdin.buffer.read()
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise CommandError(f"standard input is not UTF-8 text, at byte {error.start}") from None
    return re.sub(r"\r?\n\Z", "", text)


def harmless(text: str) -> str:
    """A model's escape codes must not drive the terminal."""
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        print(one_line(f"note: {note}"), file=sys.stderr)


def one_line(text: str) -> str:
    return harmless(" ".join(text.split()))
