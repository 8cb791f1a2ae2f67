"""The entry point."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pkgutil import resolve_name

from pipit_model.checkpoint.errors import CheckpointError
from pipit_server.bench.errors import BenchError
from pipit_server.cli import CommandError
from pipit_server.config.settings import SettingsError

# Each command's function in this package that adds its arguments, and its line in the help.
_COMMANDS = {
    "serve": ("serve:add_arguments", "serve models over REST and gRPC"),
    "chat": ("chat:add_arguments", "talk to a model, with a server or without"),
    "batch": ("batch:add_arguments", "answer a file of requests, without a server"),
    "generate": ("generate:add_arguments", "continue a prompt on a running server"),
    "tokenize": ("tokenize:add_arguments", "turn text into token ids on a running server"),
    "classify": ("classify:add_arguments", "classify pictures, texts or the rows of tables"),
    "embed": ("embed:add_arguments", "turn texts into vectors on a running server"),
    "models": ("models:add_arguments", "list, load or unload the models of a running server"),
    "list": ("model_files:add_list_arguments", "list the downloaded models"),
    "pull": ("model_files:add_pull_arguments", "download models now, or update cached ones"),
    "cache": ("model_files:add_cache_arguments", "list or clear the weight cache"),
    "inspect": (
        "model_files:add_inspect_arguments",
        "print a model's layers, parameters and memory",
    ),
    "train": ("train:add_arguments", "train a classifier of rows, pictures or texts"),
    "bench": (
        "bench:add_arguments",
        "measure the throughput and latency of an OpenAI-style server",
    ),
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="pipit", description="A fast, reproducible inference server for small models."
    )
    parser.add_argument("--version", action="version", version=version("pipit-serve"))
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command, (add_arguments, summary) in _COMMANDS.items():
        sentence = f"{summary[0].upper()}{summary[1:]}."
        subparser = commands.add_parser(command, help=summary, description=sentence)
        subparser.set_defaults(usage_error=subparser.error)
        resolve_name(f"pipit_server.cli.{add_arguments}")(subparser)
    args = parser.parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # labels need not fit the locale
    try:
        exit_code: int = args.run(args) or 0
        sys.stdout.flush()
        return exit_code
    except (CommandError, BenchError, CheckpointError, SettingsError) as error:
        print(f"pipit: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`; Python would complain of it again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141  # as if SIGPIPE had ended us
