"""Fuzzes Pipit's own parsers for time: python -m benchmarks.parser_time

Each input is a random beginning, a random unit many times over, and a random end, which is what
makes a pattern backtrack or a loop go quadratic. It is parsed at one length and at ten times it.
Exits with 1 if any takes more than 30 times as long.
"""

import argparse
import contextlib
import json
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.checkpoint.source import locate
from pipit_model.classifiers.checkpoint import ClassifierCheckpoint
from pipit_model.classifiers.table_input import TableInput
from pipit_model.classifiers.tables import CategoryColumn, NumberColumn
from pipit_model.inputs import cells
from pipit_model.inputs.errors import InputError
from pipit_model.inputs.table_files import TablePart
from pipit_proto.v1.inference_pb2 import ClassifyRequest
from pipit_server.config.settings import SettingsError, load_settings
from pipit_server.errors import ServiceError
from pipit_server.kinds import checkpoint_type
from pipit_server.piecewise.json_text import read_json
from pipit_server.rpc import wire
from pipit_server.service.generate.stop_strings import StopFilter

_MOST_GROWTH = 30
_NOISE_SECONDS = 0.02  # less than this at the greater length proves nothing
_READ_IN_PIECES = ("JSON", "gRPC message")  # which begins at 64 KiB
_TABLE = TableInput((NumberColumn("a"), CategoryColumn("b", ("x", "1"))))
_CELL = [*"1.,e-+ x'", "000", "\u0301", "\u0316", "\u0f73", "\u200b", "inf"]
_JSON = [*'[]{},:"\\1 ', '"a"', '"a":1,', "[],", "\\u00e9"]


def _cell(text: str) -> None:
    cells.decimal_marks([text])
    cells.name_key(text)
    _TABLE.read_rows([[1, text]])


def _stop_strings(text: str) -> None:
    stops = StopFilter([text[first : first + 1000] + "c" for first in range(64)])
    for at in range(0, len(text), 4):
        stops.push(text[at : at + 4])


def _server_config(folder: Path, text: str) -> None:
    (folder / "pipit.toml").write_text(f'[models."{text}"]\nsource = "{text}"\nstop = "{text}"')
    load_settings([], {"config": str(folder / "pipit.toml")}, {})


def _classifier_config(folder: Path, config: str, text: str) -> None:
    """The text becomes a label and the name of a column."""
    quoted = json.dumps(text)
    (folder / "config.json").write_text(
        config.replace('"pixel_0_0"', quoted).replace('"9"', quoted)
    )
    ClassifierCheckpoint.open(folder)


def _seconds(parse: Callable[[str], object], text: str) -> float:
    start = time.process_time()
    with contextlib.suppress(InputError, ServiceError, SettingsError, CheckpointError):
        parse(text)
    return time.process_time() - start


def _fuzz(name: str, parse: Callable[[str], object], words: list[str], tries: int) -> bool:
    """Prints the slowest input, and any that grows too fast. True if there is one of those."""
    rng, slowest, has_missed = random.Random(name), (0.0, ""), False
    length = 70_000 if name in _READ_IN_PIECES else 12_000  # ten times this fits in a cell
    for _ in range(tries):
        first, unit, last = ("".join(rng.choices(words, k=rng.randint(1, 3))) for _ in range(3))
        short, long = (first + unit * (n // len(unit)) + last for n in (length, 10 * length))
        seconds, shown = _seconds(parse, long), f"{first!a} + {unit!a} * n + {last!a}"
        slowest = max(slowest, (seconds, shown))
        allowed = max(_MOST_GROWTH * _seconds(parse, short), _NOISE_SECONDS)
        if seconds > allowed and _seconds(parse, long) > allowed:
            print(f"{name:<18}{seconds:>7.3f} s  MISS: {shown}")
            has_missed = True
    print(f"{name:<18}{slowest[0]:>7.3f} s  at worst, for {slowest[1]}", flush=True)
    return has_missed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tries", type=int, default=40, help="for each parser")
    tries = parser.parse_args().tries
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(locate("digits", checkpoint_type), Path(scratch, "digits"))
        config = (folder / "config.json").read_text()
        parsers = {
            "cell": (_cell, _CELL),
            "table": (
                lambda text: _TABLE.read_part(TablePart.read(text.encode(), _TABLE.names)),
                [*'1,;"\n\r\t a', "a,b\n", "1.234,x\n", "\u0301\u0316"],
            ),
            "stop strings": (_stop_strings, [*"ab"]),
            "JSON": (lambda text: read_json(f'{{"a":[{text}]}}'.encode(), "it"), _JSON),
            "gRPC message": (
                lambda text: wire.decode(ClassifyRequest, text.encode("latin-1"), lambda: None),
                ["\x12\x00", "\x1a\x01a", "\x28\x01", "\x12\x02\x12\x00", "\x80"],
            ),
            "server config": (partial(_server_config, folder), [*"a.-@/= "]),
            "classifier config": (partial(_classifier_config, folder, config), _CELL),
        }
        return int(sum(_fuzz(name, *parser, tries) for name, parser in parsers.items()) > 0)


if __name__ == "__main__":
    sys.exit(main())
