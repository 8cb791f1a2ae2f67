"""The options of a server and its models, as flags."""

import argparse
from collections.abc import Iterable
from functools import partial
from typing import Literal, get_args, get_origin

from pipit_server.config.options import OPTIONS


def add_options(parser: argparse._ActionsContainer, names: Iterable[str]) -> None:
    """A flag that is not given stays out of the result, so a variable or the config file counts."""
    add = partial(parser.add_argument, default=argparse.SUPPRESS)
    for name in names:
        field = OPTIONS[name]
        flag, kind = f"--{name.replace('_', '-')}", field.annotation
        if kind is bool:
            add(flag, action="store_true", help=field.description)
            continue
        if get_origin(kind) is tuple:
            add(flag, action="append", metavar=name.upper(), help=field.description)
            continue
        default = "" if field.default is None else f" (default: {field.default})"
        if get_origin(kind) is Literal:
            metavar = "|".join(get_args(kind))
        else:
            metavar = name.upper() if str in (kind, *get_args(kind)) else "N"
        add(flag, metavar=metavar, help=f"{field.description}{default}")
