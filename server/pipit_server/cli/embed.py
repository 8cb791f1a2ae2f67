"""`pipit embed`."""

import argparse
import json
import re
import sys
from itertools import islice

from pipit_server.cli import CommandError, remote

_TEXTS_A_CALL = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = 'Each vector is a line of JSON. Example: pipit embed "A bird." "A plane."'
    add = parser.add_argument
    add("texts", nargs="*", metavar="TEXT", help="default: each line of standard input")
    remote.add_model_flag(parser)
    add("--prompt-name", metavar="NAME", help="one of the model's own prefixes, such as query")
    add("--dimensions", type=int, metavar="N", help="keep only the first so many")
    add("--no-normalize", action="store_true", help="leave the vectors as the model gives them")
    add(
        "--truncate",
        action=argparse.BooleanOptionalAction,
        help="cut a text that is too long (default: as the model is served)",
    )
    remote.add_server_flags(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from pipit_client import InvalidRequest

    texts = dict(enumerate(args.texts, 1))  # by their numbers, which count blank lines too
    if args.texts in ([], ["-"]):
        texts = _filled_lines(remote.read_text(next(iter(args.texts), None), "TEXT"))
    if not texts:
        raise CommandError("there is nothing to embed")
    with remote.connected(args) as client:
        waiting, first_model = iter(texts), None
        while numbers := list(islice(waiting, _TEXTS_A_CALL)):
            batch = [texts[number] for number in numbers]
            try:
                reply = client.embed(
                    batch,
                    model=args.model,
                    prompt_name=args.prompt_name,
                    dimensions=args.dimensions,
                    normalize=not args.no_normalize,
                    truncate=args.truncate,
                )
            except InvalidRequest as error:
                raise CommandError(remote.one_line(_numbered(error.message, numbers))) from None
            first_model = first_model or (reply.model, reply.model_version)
            remote.require_same_model(first_model, (reply.model, reply.model_version))
            for at, (text, vector) in enumerate(zip(batch, reply.vectors, strict=True)):
                if was_cut := at in reply.truncated:
                    print(f"pipit: text {numbers[at]} was cut to fit", file=sys.stderr)
                whole_line = {"text": text, "embedding": vector, "truncated": was_cut}
                print(json.dumps(whole_line if args.json else vector))


def _filled_lines(whole: str) -> dict[int, str]:
    lines = re.split(r"\r\n?|\n", whole.rstrip("\r\n"))
    filled = {number: line for number, line in enumerate(lines, 1) if line.strip()}
    blank = [number for number in range(1, max(filled, default=0)) if number not in filled]
    if blank:
        remote.print_notes([f"empty lines are left out: {len(blank)}, such as line {blank[0]}"])
    return filled


def _numbered(message: str, numbers: list[int]) -> str:
    """The server counts from 0 in each call, and a user from 1 through all the input."""
    return re.sub(r"^`texts\[(\d+)\]`", lambda at: f"text {numbers[int(at[1])]}", message)
