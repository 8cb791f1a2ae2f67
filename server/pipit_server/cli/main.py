"""The entry point."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version

from pipit_model.checkpoint.errors import CheckpointError
from pipit_server.cli import (
    CommandError,
    batch,
    bench,
    cache,
    chat,
    classify,
    embed,
    generate,
    inspect,
    models,
    pull,
    serve,
    tokenize,
    train,
)
from pipit_server.config.settings import SettingsError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="pipit", description="A fast, reproducible inference server for small models."
    )
    parser.add_argument("--version", action="version", version=version("pipit-serve"))
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    remote = generate, tokenize, classify, embed, models
    for command in (serve, chat, batch, *remote, pull, cache, inspect, train, bench):
        command.register(commands)
    args = parser.parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # labels need not fit the locale
    try:
        exit_code: int = args.run(args) or 0
        sys.stdout.flush()
        return exit_code
    except (CommandError, CheckpointError, SettingsError) as error:
        print(f"pipit: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`; Python would complain of it again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141  # as if SIGPIPE had ended us
