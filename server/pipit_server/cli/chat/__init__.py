"""`pipit chat`."""

import argparse

from pipit_server.cli import remote
from pipit_server.cli.generate import add_sampling_flags
from pipit_server.cli.options import add_options

LOCAL_OPTIONS = (
    "device",
    "dtype",
    "base",
    "draft",
    "threads",
    "context_length",
    "chat_template",
    "no_weight_cache",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Talk to a model. Ctrl-C stops a reply, and Ctrl-D leaves. From a pipe, each line is one "
        "message."
    )
    parser.epilog = "Example: pipit chat HuggingFaceTB/SmolLM2-135M-Instruct"
    add = parser.add_argument
    add(
        "source",
        nargs="?",
        metavar="MODEL",
        help="run this hub id or folder here, without a server",
    )
    remote.add_model_flag(parser)
    add("--system", metavar="TEXT", help="a system message")
    add("--no-history", action="store_true", help="do not keep what you type for the next time")
    add_options(parser, LOCAL_OPTIONS)
    add_sampling_flags(parser)
    remote.add_server_flags(parser, has_json=False)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    if args.source and args.url:
        args.source, args.model = None, args.source
    local = {name: getattr(args, name) for name in LOCAL_OPTIONS if name in args}
    if local and not args.source:
        args.usage_error(f"--{min(local).replace('_', '-')} is for a MODEL that runs here")
    from pipit_server.cli.chat.conversation import converse  # slow to import

    return converse(args, local)
