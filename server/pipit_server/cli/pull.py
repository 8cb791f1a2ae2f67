"""`pipit pull`."""

import argparse

from pipit_model.checkpoint.lora import Adapter
from pipit_model.checkpoint.source import locating
from pipit_server.kinds import checkpoint_type


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "pull",
        help="download models now, or update cached ones",
        description="Download the newest files of each model, so that it can be served offline.",
    )
    parser.add_argument("models", nargs="+", metavar="MODEL[@REVISION]")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    for model in args.models:
        with locating(model, checkpoint_type, refresh=True) as folder:
            if adapter := Adapter.find(folder):
                adapter.locate_base(checkpoint_type, refresh=True)
        print(f"{model} is in {folder}")
