"""`pipit inspect`: a model's layers, parameters and memory, read from its files' headers."""

import argparse

from pipit_server.kinds import open_checkpoint


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser("inspect", help="print a model's layers, parameters and memory")
    parser.add_argument("model", metavar="MODEL", help="a folder, a Hugging Face id, or digits")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    _, checkpoint = open_checkpoint(args.model)
    print(f"{args.model}: " + "\n".join(checkpoint.summary()))
