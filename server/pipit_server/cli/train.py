"""`pipit train`: from a table or a folder of pictures to a classifier that can be served."""

import argparse
import shlex
import sys
from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING

from pipit_model.classifiers.errors import ExportError
from pipit_model.inputs.errors import InputError
from pipit_model.training.recipe import ACTIVATIONS, CNN, MLP, Recipe, TrainingError
from pipit_server.cli.errors import CommandError

if TYPE_CHECKING:
    from pipit_model.training.dataset import Dataset
    from pipit_model.training.loop import Trained

_WIDEST_MATRIX = 30  # classes; beyond it, the confusions are listed


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser("train", help="train a classifier on a table or on pictures")
    kinds = parser.add_subparsers(dest="kind", required=True)

    mlp = kinds.add_parser("mlp", help="an MLP, on a CSV or TSV file with a header")
    mlp.add_argument("data", type=Path, metavar="TABLE")
    mlp.add_argument("--label", required=True, metavar="COLUMN", help="the column to predict")
    for flag, purpose in (
        ("--ignore", "leave this column out"),
        ("--categorical", "read this column as categories, even if it holds numbers"),
    ):
        mlp.add_argument(flag, action="append", default=[], metavar="COLUMN", help=purpose)
    _add_shared_options(mlp, MLP)

    cnn = kinds.add_parser("cnn", help="a CNN, on a folder of pictures for each class")
    cnn.add_argument("data", type=Path, metavar="IMAGE_FOLDER")
    cnn.add_argument("--size", type=int, help="the pictures' side (their own, up to 64)")
    cnn.add_argument(
        "--channels",
        type=widths,
        metavar="N,...",
        help=f"of each convolution ({','.join(map(str, CNN.channels))})",
    )
    _add_shared_options(cnn, CNN)


def widths(text: str) -> tuple[int, ...]:
    return tuple(int(width) for width in text.split(",") if width.strip())


def _add_shared_options(parser: argparse.ArgumentParser, defaults: Recipe) -> None:
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="FOLDER", help="where to write the model")
    add("--overwrite", action="store_true", help="replace a classifier that is already there")
    hidden = ",".join(map(str, defaults.hidden))
    add("--hidden", type=widths, metavar="N,...", help=f"widths of the dense layers ({hidden})")
    add("--activation", choices=ACTIVATIONS, help="(%(default)s)")
    add("--layer-norm", action="store_true", help="normalise each dense layer")
    add("--dropout", type=float, help="after each dense layer (%(default)s)")
    add("--epochs", type=int, help="at most (%(default)s)")
    add("--batch-size", type=int, help="(%(default)s)")
    add("--learning-rate", type=float, help="at the start; it decays to 0 (%(default)s)")
    add("--validation", type=float, help="the share of each class to hold out (%(default)s)")
    add("--patience", type=int, help="stop after so many epochs without gain (%(default)s)")
    add("--seed", type=int, help="for the split, the weights and the order (%(default)s)")
    add("--threads", type=int, help="(1 for an MLP, and the cores for a CNN)")
    add("--credit", metavar="TEXT", help="where the data came from, kept in config.json")
    add("--no-progress", action="store_true", help="show no progress bar")
    parser.set_defaults(run=run, **asdict(defaults))


def run(args: argparse.Namespace) -> None:
    try:
        _train(args)
    except (TrainingError, InputError, ExportError) as error:
        raise CommandError(str(error)) from None
    except BrokenPipeError:
        raise
    except OSError as error:
        raise CommandError(f"{error.filename or args.data}: {error.strerror}") from None


def _train(args: argparse.Namespace) -> None:
    from pipit_model.classifiers.export.destination import check_destination

    recipe = Recipe(**{field.name: getattr(args, field.name) for field in fields(Recipe)})
    if args.threads is not None and args.threads < 1:
        raise CommandError(f"--threads is {args.threads}; it must be at least 1")
    check_destination(args.out, args.overwrite)
    data = _read(args, recipe)
    for note in data.notes:
        print(f"note: {note}", file=sys.stderr)
    print(_summary(data), flush=True)

    import torch

    from pipit_model.classifiers.export.writing import write_classifier
    from pipit_model.training.loop import train
    from pipit_server.engine.host import default_threads

    # An MLP's steps are too small to repay waking other threads.
    torch.set_num_threads(args.threads or (1 if args.kind == "mlp" else default_threads()))
    trained = train(data, recipe, progress=not args.no_progress)
    metadata = {"recipe": asdict(recipe), "validation_accuracy": round(trained.accuracy, 4)}
    if args.credit:
        metadata["credit"] = args.credit
    write_classifier(
        trained.module,
        args.out,
        data.input,
        data.labels,
        metadata=metadata,
        overwrite=args.overwrite,
    )
    print(
        f"Validation accuracy: {trained.accuracy:.1%} ({trained.confusion.trace()} of "
        f"{len(data.validation)}), from epoch {trained.best_epoch} of {len(trained.history)}"
    )
    print("", *_confusion(trained, data.labels), "", sep="\n")
    folder = str(args.out) if args.out.is_absolute() else f"./{args.out}"
    print(f"Serve it with: pipit serve {shlex.quote(folder)}")


def _read(args: argparse.Namespace, recipe: Recipe) -> "Dataset":
    from pipit_model.training.image_data import read_pictures
    from pipit_model.training.table_data import read_table

    if args.kind == "cnn":
        return read_pictures(args.data, recipe, size=args.size, progress=not args.no_progress)
    data = args.data.read_bytes()
    return read_table(data, args.label, recipe, ignore=args.ignore, categorical=args.categorical)


def _summary(data: "Dataset") -> str:
    from pipit_model.inputs.tables import CategoryColumn, TableInput

    if isinstance(data.input, TableInput):
        texts = [c.name for c in data.input.columns if isinstance(c, CategoryColumn)]
        what = f"rows of {len(data.input.columns)} columns"
        what += f" (as categories: {', '.join(texts)})" if texts else ""
    else:
        what = f"pictures of {'x'.join(map(str, data.input.shape))}"
    return (
        f"{len(data.targets)} {what} in {len(data.labels)} classes: {len(data.training)} to learn "
        f"from, {len(data.validation)} to validate on"
    )


def _confusion(trained: "Trained", labels: list[str]) -> list[str]:
    counts: list[list[int]] = trained.confusion.tolist()
    if len(labels) > _WIDEST_MATRIX:
        mistakes = [
            (count, labels[true], labels[predicted])
            for true, row in enumerate(counts)
            for predicted, count in enumerate(row)
            if count and true != predicted
        ]
        worst = sorted(mistakes, reverse=True)[:_WIDEST_MATRIX]
        return ["Commonest confusions:", *(f"{n:>6}  {a} taken for {b}" for n, a, b in worst)]
    rows = [["", *labels]]
    rows += ([label, *map(str, row)] for label, row in zip(labels, counts, strict=True))
    sizes = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.rjust, row, sizes)) for row in rows)
    return ["Confusion matrix (a row is the true class, a column the predicted one):", *lines]
