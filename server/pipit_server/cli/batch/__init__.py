"""`pipit batch`."""

import argparse
import sys
from pathlib import Path

from pipit_server.cli.options import add_options
from pipit_server.config.options import ModelOptions
from pipit_server.config.settings import load_settings, quieten_libraries
from pipit_server.logs import configure_logging

_OPTIONS = (
    "device",
    "threads",
    *(name for name in ModelOptions.model_fields if name != "max_waiting"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Answer a JSON Lines file. Each line is a body for /generate, /embed, /rerank or "
        "/classify, as suits the model, and may have an `id`. A file for OpenAI's Batch API "
        "works too. If a run is stopped, the same command goes on from there."
    )
    parser.epilog = "Example: pipit batch openai-community/gpt2 prompts.jsonl --out replies.jsonl"
    add = parser.add_argument
    add("source", metavar="MODEL", help="a hub id or a folder")
    add("requests", type=Path, metavar="IN.jsonl")
    add("--out", type=Path, required=True, metavar="OUT.jsonl", help="one line for each, in order")
    add("--seed", type=int, metavar="N", help="derive a seed for each line that has none")
    add("--overwrite", action="store_true", help="start afresh, even if --out is there")
    add("--no-progress", action="store_true", help="show no progress bar")
    add_options(parser, _OPTIONS)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    flags = {name: getattr(args, name) for name in _OPTIONS if name in args}
    settings = load_settings([args.source], flags | {"max_waiting": sys.maxsize}, {})
    configure_logging("text")
    quieten_libraries()
    import uvloop

    from pipit_server.cli.batch.job import answer_file  # slow to import

    return uvloop.run(answer_file(args, settings.for_one_model()))
