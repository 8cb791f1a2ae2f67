"""`pipit tokenize`."""

import argparse
import json
from dataclasses import asdict

from pipit_server.cli import CommandError, remote


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = 'Example: pipit tokenize "Hello world" --pieces'
    parser.add_argument("text", nargs="?", metavar="TEXT", help="default: standard input")
    parser.add_argument(
        "--model", metavar="NAME", help="needed if an encoder has other models beside it"
    )
    parser.add_argument("--pieces", action="store_true", help="also show each token's text")
    remote.add_server_flags(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    text = remote.read_text(args.text, "TEXT")
    with remote.connected(args) as client:
        if not args.model:
            of_text = [model for model in client.models() if model.context_length]
            if len(of_text) > 1 and any(model.kind != "decoder" for model in of_text):
                names = ", ".join(model.name for model in of_text)
                raise CommandError(f"several models could be meant: give --model as one of {names}")
        result = client.tokenize(text, model=args.model, pieces=args.pieces)
        if args.json:
            print(json.dumps(asdict(result) | {"count": len(result.tokens)}))
        elif args.pieces:
            for piece in result.pieces:
                print(f"{piece.id:>7}  {piece.text!r}")
        else:
            print(*result.tokens)
