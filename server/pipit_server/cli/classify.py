"""`pipit classify`."""

import argparse
import json
import sys
from dataclasses import asdict

from pipit_server.cli import remote


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "classify",
        help="classify pictures or the rows of a CSV file on a running server",
        description="Classify pictures, or the rows of CSV files, on a running server. Each gets "
        "one line. A file that is refused is reported, and the others still go.",
        epilog="Example: pipit classify cat.jpg --top-k 3",
    )
    parser.add_argument("files", nargs="+", metavar="FILE", help="- is standard input")
    remote.add_model_flag(parser)
    parser.add_argument(
        "--top-k", type=int, default=3, metavar="N", help="labels to show (default: %(default)s)"
    )
    parser.add_argument("--logits", action="store_true", help="with --json, add the raw outputs")
    remote.add_server_flags(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from pipit_client import InvalidRequest, TooLarge

    exit_code = 0
    with remote.connected(args) as client:
        for file in args.files:
            try:
                results = client.classify(
                    sys.stdin.buffer.read() if file == "-" else file,
                    model=args.model,
                    top_k=args.top_k,
                    logits=args.logits,
                )
            except (InvalidRequest, TooLarge) as error:
                exit_code = _complain(file, error.message)
                continue
            except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
                exit_code = _complain(file, str(error.strerror))
                continue
            for number, result in enumerate(results, 1):
                if args.json:
                    print(json.dumps({"file": file, "item": number} | asdict(result)))
                    continue
                place = file if len(results) == 1 else f"{file}, row {number}"
                scores = " | ".join(f"{t.label} {t.score:.1%}" for t in result.top or [result])
                print(remote.one_line(f"{place}: {scores}"))
    return exit_code


def _complain(file: str, cause: str) -> int:
    print(remote.one_line(f"pipit: {file}: {cause}"), file=sys.stderr)
    return 1
