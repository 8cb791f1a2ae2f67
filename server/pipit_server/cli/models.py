"""`pipit models`."""

import argparse
import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from pipit_server.cli import remote
from pipit_server.config.settings import load_settings

if TYPE_CHECKING:
    from pipit_client import Model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [list | load [NAME=]MODEL[@REVISION] | unload NAME] [options]"
    parser.epilog = "Example: pipit models load smol=HuggingFaceTB/SmolLM2-135M-Instruct"
    add = parser.add_argument
    add("action", nargs="?", default="list", choices=("list", "load", "unload"))
    add("model", nargs="?", metavar="MODEL", help="a hub id or folder to load, or a name to unload")
    add("--admin-key", metavar="KEY", help="to load and unload (default: $PIPIT_ADMIN_KEY)")
    remote.add_server_flags(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    if (args.action == "list") != (args.model is None):
        args.usage_error("list takes no MODEL" if args.model else f"{args.action} needs a MODEL")
    as_admin = args.action != "list"
    args.api_key = args.admin_key or args.api_key
    if as_admin or not remote.key_from_environment():
        args.api_key = args.api_key or os.environ.get("PIPIT_ADMIN_KEY")
    with remote.connected(args, as_admin=as_admin) as client:
        if args.action == "unload":
            client.unload_model(args.model)
            print(
                json.dumps({"unloaded": args.model}) if args.json else f"{args.model} is unloaded"
            )
        elif args.action == "load":
            model = client.load_model(*_name_and_source(args.model))
            print(json.dumps(asdict(model)) if args.json else _table([model]))
        else:
            models = client.models()
            print(json.dumps(list(map(asdict, models))) if args.json else _table(models))


def _name_and_source(text: str) -> tuple[str, str]:
    """Named as `pipit serve` would name it."""
    [model] = load_settings([text], {}, {}).models
    folder = Path(model.source)  # the server has a working folder of its own
    return model.name, str(folder.resolve()) if folder.is_dir() else model.source


def _table(models: list["Model"]) -> str:
    rows: list[tuple[str, ...]] = [("NAME", "KIND", "PARAMETERS", "DTYPE", "TAKES", "SOURCE")]
    rows += [(m.name, m.kind, f"{m.parameters:,}", m.dtype, _takes(m), m.source) for m in models]
    if any(model.on_demand for model in models):
        states = ["LOADED", *map(_state, models)]
        rows = [(*row[:-1], state, row[-1]) for row, state in zip(rows, states, strict=True)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return remote.harmless("\n".join(lines))


def _state(model: "Model") -> str:
    return ("yes" if model.loaded else "no") if model.on_demand else "always"


def _takes(model: "Model") -> str:
    if model.context_length:
        return f"{'chat' if model.chat else 'text'}, {model.context_length} tokens"
    return f"rows of {len(model.columns)}" if model.columns else "pictures"
