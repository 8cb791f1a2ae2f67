"""`pipit generate`."""

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipit_server.cli import CommandError, remote

if TYPE_CHECKING:
    from pipit_client import Stream


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = 'Example: pipit generate "Once upon a time" --max-tokens 40'
    parser.add_argument("prompt", nargs="?", metavar="PROMPT", help="default: standard input")
    remote.add_model_flag(parser)
    parser.add_argument("--chat", action="store_true", help="send PROMPT as a user's message")
    parser.add_argument("--system", metavar="TEXT", help="a system message; implies --chat")

    add = add_sampling_flags(parser).add_argument
    add("--logprobs", type=int, metavar="N", help="with --json, score each token and N rivals")
    add("--truncate", action="store_true", help="drop the start of a prompt that is too long")

    add = parser.add_argument_group("constraining the reply").add_argument
    add("--json-schema", metavar="FILE", help="to JSON that fits this schema")
    add("--regex", metavar="PATTERN", help="to a match of this")
    add("--allowed-text", dest="allowed_texts", action="append", metavar="TEXT", help="repeatable")
    remote.add_server_flags(parser)
    parser.set_defaults(run=run)


def add_sampling_flags(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("sampling (the defaults are the model's)")
    add = group.add_argument
    add("--max-tokens", type=int, metavar="N", help="the longest reply")
    add("--temperature", type=float, metavar="X", help="0 always takes the likeliest token")
    add("--top-k", type=int, metavar="N", help="keep the N likeliest tokens")
    add("--top-p", type=float, metavar="X", help="then keep this share of the probability")
    add("--min-p", type=float, metavar="X", help="then drop those below this share of the best")
    add("--repetition-penalty", type=float, metavar="X", help="above 1 discourages repeats")
    add("--seed", type=int, metavar="N", help="the same seed gives the same reply")
    add("--stop", action="append", metavar="TEXT", help="end the reply here; may be repeated")
    return group


def run(args: argparse.Namespace) -> None:
    prompt: Any = remote.read_text(args.prompt, "PROMPT")
    if args.chat or args.system is not None:
        system = [] if args.system is None else [{"role": "system", "content": args.system}]
        prompt = [*system, {"role": "user", "content": prompt}]
    options = generate_options(args)
    with remote.connected(args) as client:
        if args.json_schema:
            options["json_schema"] = _read_schema(Path(args.json_schema))
        with client.stream(prompt, model=args.model, **options) as stream:
            if args.json:
                print(json.dumps(asdict(stream.result())))
            else:
                show(stream, [])
                if stream.result().finish_reason == "length" and args.max_tokens is None:
                    print("[the reply was cut at its limit: see --max-tokens]", file=sys.stderr)


def generate_options(args: argparse.Namespace) -> dict[str, Any]:
    """The flags that are named after options of the client's `generate`."""
    from pipit_client import GenerateOptions

    return {name: getattr(args, name) for name in GenerateOptions.__annotations__ if name in args}


def show(stream: "Stream", texts: list[str]) -> None:
    """`texts` gains what was printed, even if the reply is broken off."""
    is_terminal = sys.stdout.isatty()
    try:
        for delta in stream:
            texts.append(delta.text)
            print(remote.harmless(delta.reasoning), end="", file=sys.stderr, flush=True)
            print(remote.harmless(delta.text) if is_terminal else delta.text, end="", flush=True)
    finally:
        if texts:  # so that an error, or the shell's prompt, gets a line of its own
            print(flush=True)


def _read_schema(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise CommandError(f"{path} is not JSON: {error}") from None
