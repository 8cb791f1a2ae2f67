"""`pipit classify`."""

import argparse
import json
import sys
import textwrap
from dataclasses import asdict
from typing import TYPE_CHECKING

from pipit_server.cli import remote

if TYPE_CHECKING:
    from pipit_client import Classification


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "classify",
        help="classify pictures, texts or the rows of a CSV file on a running server",
        description="Classify pictures, texts, or the rows of CSV files, on a running server. Each "
        "gets one line. A file that is refused is reported, and the others still go.",
        epilog="Example: pipit classify cat.jpg --top-k 3",
    )
    parser.add_argument("files", nargs="*", metavar="FILE", help="- is standard input")
    parser.add_argument("--text", action="append", default=[], help="a text; may be repeated")
    remote.add_model_flag(parser)
    parser.add_argument(
        "--top-k", type=int, default=3, metavar="N", help="labels to show (default: %(default)s)"
    )
    parser.add_argument("--logits", action="store_true", help="with --json, add the raw outputs")
    remote.add_server_flags(parser)
    parser.set_defaults(run=run, usage_error=parser.error)


def run(args: argparse.Namespace) -> int:
    from pipit_client import InvalidRequest, TooLarge

    if not (args.files or args.text):
        args.usage_error("give a FILE, or --text")
    exit_code, options = 0, {"model": args.model, "top_k": args.top_k, "logits": args.logits}
    with remote.connected(args) as client:
        results = client.classify_texts(args.text, **options) if args.text else []
        for text, result in zip(args.text, results, strict=True):
            place = textwrap.shorten(text, 60, placeholder="...")
            _show(args, result, {"text": text}, place + " (cut to fit)" * result.truncated)
        for file in args.files:
            try:
                items = sys.stdin.buffer.read() if file == "-" else file
                results = client.classify(items, **options)
            except (InvalidRequest, TooLarge) as error:
                exit_code = _complain(file, error.message)
                continue
            except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
                exit_code = _complain(file, str(error.strerror))
                continue
            for number, result in enumerate(results, 1):
                place = file if len(results) == 1 else f"{file}, row {number}"
                _show(args, result, {"file": file, "item": number}, place)
    return exit_code


def _show(
    args: argparse.Namespace, result: "Classification", source: dict[str, object], place: str
) -> None:
    scores = " | ".join(f"{own.label} {own.score:.1%}" for own in result.top or [result])
    print(
        json.dumps(source | asdict(result)) if args.json else remote.one_line(f"{place}: {scores}")
    )


def _complain(file: str, cause: str) -> int:
    print(remote.one_line(f"pipit: {file}: {cause}"), file=sys.stderr)
    return 1
