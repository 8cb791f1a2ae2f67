"""Reads the data, fits a network or a head, and writes it. Torch loads once the data is read."""

import argparse
import shlex
import sys
from dataclasses import asdict, fields
from typing import Any

from pipit_model.classifiers.export.destination import check_destination
from pipit_model.extras import has_torch, missing_torch
from pipit_model.inputs.sheets import Source
from pipit_model.training.dataset import Confusion
from pipit_model.training.gap_words import GapWords
from pipit_model.training.image_data import list_pictures, read_pictures
from pipit_model.training.recipe import CNN, Recipe
from pipit_model.training.table_data import read_table, read_texts
from pipit_server.cli import CommandError
from pipit_server.cli.remote import harmless, print_notes
from pipit_server.cli.train.report import introduce, report
from pipit_server.engine.host import default_threads, keep_freed_blocks

# The other settings are for a network's own training.
_FOR_ANY_FIT = ("validation", "seed", "balance", "folders_are_classes")


def train_and_write(args: argparse.Namespace) -> None:
    if not has_torch():
        raise CommandError(missing_torch("training"))
    recipe = Recipe(**{field.name: getattr(args, field.name) for field in fields(Recipe)})
    if args.threads is not None and args.threads < 1:
        raise CommandError(f"--threads is {args.threads}; it must be at least 1")
    # An MLP's steps are too small to repay waking other threads.
    args.threads = args.threads or (1 if args.kind == "mlp" else default_threads())
    args.no_progress |= not sys.stderr.isatty()
    check_destination(args.out, args.overwrite)
    (_fit_head if getattr(args, "base", None) else _train_network)(args, recipe)
    folder = str(args.out) if args.out.is_absolute() else f"./{args.out}"
    print(f"Serve it with: pipit serve {shlex.quote(folder)}")


def _train_network(args: argparse.Namespace, recipe: Recipe) -> None:
    if args.kind == "cnn":
        data = read_pictures(args.data, recipe, size=args.size, progress=not args.no_progress)
        introduce(data, f"pictures of {'x'.join(map(str, data.input.shape))}")
    else:
        columns = {name: getattr(args, name) for name in ("ignore", "categorical", "use")}
        day_first = args.dates and args.dates == "day-first"
        answers = {"day_first": day_first, "gap_words": GapWords(args.gap, args.not_gap)}
        data = read_table(_table(args), args.label, recipe, **columns, **answers)
        introduce(data, "rows")
        width = min(max(len(name) for name, _ in data.uses), 30)
        print(*(harmless(f"  {x:<{width}}  {use}") for x, use in data.uses), sep="\n", flush=True)

    import torch

    from pipit_model.classifiers.export.writing import write_classifier
    from pipit_model.training.loop import train

    torch.set_num_threads(args.threads)
    trained = train(data, recipe, progress=not args.no_progress)
    metadata = {"recipe": asdict(recipe)} | _provenance(args, trained.confusion)
    write_classifier(
        trained.module,
        args.out,
        data.input,
        data.labels,
        metadata=metadata,
        overwrite=args.overwrite,
    )
    how = f"from epoch {trained.best_epoch} of {len(trained.losses)}"
    report(trained.confusion, data.labels, how, recipe.balance)


def _fit_head(args: argparse.Namespace, recipe: Recipe) -> None:
    provenance, progress = {"base": args.base}, not args.no_progress
    if args.kind == "cnn":
        given = [name for name, default in asdict(CNN).items() if default != getattr(recipe, name)]
        if unused := [x for x in [*given, *["size"] * bool(args.size)] if x not in _FOR_ANY_FIT]:
            raise CommandError(f"--{unused[0].replace('_', '-')} does not apply with --from")
        paths, examples = list_pictures(args.data, recipe)
        introduce(examples, "pictures")
    else:
        gap_words = GapWords(args.gap, args.not_gap)
        texts, examples = read_texts(_table(args), args.text, args.label, recipe, gap_words)
        provenance["text_column"] = args.text
        introduce(examples, "texts")

    import torch

    from pipit_model.training import features, pretrained
    from pipit_model.training.head import fit_head

    keep_freed_blocks()
    base: Any
    if args.kind == "cnn":
        base = pretrained.open_picture_model(args.base)
        x = features.picture_features(base, paths, args.threads, progress)
    else:
        base, notes = pretrained.open_text_model(args.base), list[str]()
        x = features.text_features(base, texts, args.threads, progress, notes)
        print_notes(notes)
    torch.set_num_threads(args.threads)
    head = fit_head(x, examples, balance=recipe.balance)
    provenance |= _provenance(args, head.confusion)
    pretrained.write_with_head(base, head, examples.labels, args.out, provenance, args.overwrite)
    report(
        head.confusion, examples.labels, "before the head was fitted to those too", recipe.balance
    )


def _table(args: argparse.Namespace) -> Source:
    """A file is held in memory, since it may be a pipe, and a table is read more than once."""
    return Source(args.data if args.data.is_dir() else args.data.read_bytes(), args.encoding)


def _provenance(args: argparse.Namespace, confusion: Confusion) -> dict[str, Any]:
    accuracy = round(float(confusion.trace() / confusion.sum()), 4)
    return {"validation_accuracy": accuracy} | ({"credit": args.credit} if args.credit else {})
