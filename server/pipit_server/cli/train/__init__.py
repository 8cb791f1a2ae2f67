"""`pipit train`: from a table or a folder of pictures to a classifier that can be served."""

import argparse
from dataclasses import asdict
from pathlib import Path

from pipit_model.classifiers.errors import ExportError
from pipit_model.inputs.errors import InputError
from pipit_model.training.recipe import ACTIVATIONS, CNN, MLP, Recipe, TrainingError
from pipit_server.cli import CommandError

_TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = parser.add_subparsers(dest="kind", required=True)

    mlp = kinds.add_parser("mlp", help="an MLP, on a table in CSV, TSV, .xlsx or Parquet")
    _add_table_options(mlp)
    for flag, purpose in (
        ("--ignore", "leave this column out"),
        ("--categorical", "read this column as categories, even if it holds numbers"),
        ("--use", "learn from this column, even if it looks like an identifier"),
    ):
        mlp.add_argument(flag, action="append", default=[], metavar="COLUMN", help=purpose)
    mlp.add_argument("--dates", choices=("day-first", "month-first"), help="as in 01/02/2024")
    mlp.add_argument(
        "--no-shortcut", dest="shortcut", action="store_false", help="leave the linear model out"
    )
    _add_shared_options(mlp, MLP)
    _add_network_options(mlp, MLP)

    cnn = kinds.add_parser(
        "cnn", help="a CNN or a new head, on a folder of pictures for each class"
    )
    cnn.add_argument("data", type=Path, metavar="IMAGE_FOLDER")
    cnn.add_argument(
        "--from",
        dest="base",
        metavar="MODEL",
        help="fit only a head, on this ResNet or ViT, such as microsoft/resnet-50",
    )
    cnn.add_argument(
        "--folders-are-classes",
        action="store_true",
        help="the folders are classes, even if they look like train and test",
    )
    cnn.add_argument("--size", type=int, help="the pictures' side (their own, up to 64)")
    cnn.add_argument(
        "--channels",
        type=widths,
        metavar="N,...",
        help=f"of each convolution ({','.join(map(str, CNN.channels))})",
    )
    _add_shared_options(cnn, CNN)
    _add_network_options(cnn, CNN)

    text = kinds.add_parser("text", help="a head on a text encoder, from a table of texts")
    _add_table_options(text)
    text.add_argument("--text", required=True, metavar="COLUMN", help="the column to read")
    text.add_argument(
        "--from", dest="base", default=_TEXT_MODEL, metavar="MODEL", help="(%(default)s)"
    )
    _add_shared_options(text, MLP)


def widths(text: str) -> tuple[int, ...]:
    return tuple(int(width) for width in text.split(",") if width.strip())


def _add_table_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, metavar="TABLE")
    parser.add_argument("--label", required=True, metavar="COLUMN", help="the column to predict")
    parser.add_argument("--encoding", metavar="NAME", help="of a CSV file, such as cp1252 (UTF-8)")
    parser.add_argument(
        "--numbered-classes",
        action="store_true",
        help="the label's many numbers name classes, and are no measurement",
    )
    for flag, meaning in (("--gap", "a gap"), ("--not-gap", "a class or a category")):
        purpose = f"in labels and categories, this word, such as NA, is {meaning}"
        parser.add_argument(flag, action="append", default=[], metavar="WORD", help=purpose)


def _add_shared_options(parser: argparse.ArgumentParser, defaults: Recipe) -> None:
    parser.set_defaults(run=run, **asdict(defaults))
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="FOLDER", help="where to write the model")
    add("--overwrite", action="store_true", help="replace a classifier that is already there")
    add("--validation", type=float, help="the share of each class to hold out (%(default)s)")
    add(
        "--balance", action="store_true", help="weigh each class alike, to catch more of a rare one"
    )
    add("--seed", type=int, help="for the split, the weights and the order (%(default)s)")
    add("--threads", type=int, help="(1 for an MLP, and else the cores)")
    add("--credit", metavar="TEXT", help="where the data came from, kept in config.json")
    add("--no-progress", action="store_true", help="show no progress bar")


def _add_network_options(parser: argparse.ArgumentParser, defaults: Recipe) -> None:
    add = parser.add_argument
    hidden = ",".join(map(str, defaults.hidden))
    add("--hidden", type=widths, metavar="N,...", help=f"widths of the dense layers ({hidden})")
    add("--activation", choices=ACTIVATIONS, help="(%(default)s)")
    add("--layer-norm", action="store_true", help="normalise each dense layer")
    add("--dropout", type=float, help="after each dense layer (%(default)s)")
    add("--epochs", type=int, help="at most (%(default)s)")
    add("--batch-size", type=int, help="(%(default)s)")
    add("--learning-rate", type=float, help="at the start; it decays to 0 (%(default)s)")
    add("--patience", type=int, help="stop after so many epochs without gain (%(default)s)")


def run(args: argparse.Namespace) -> None:
    from pipit_server.cli.train.job import train_and_write  # slow to import

    try:
        train_and_write(args)
    except (TrainingError, InputError, ExportError) as error:
        raise CommandError(str(error)) from None
    except BrokenPipeError:
        raise
    except OSError as error:
        raise CommandError(f"{error.filename or args.data}: {error.strerror}") from None
