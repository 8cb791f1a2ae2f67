"""`pipit classify`."""

import argparse
from pathlib import Path

from pipit_server.cli import remote


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Classify pictures, folders of them, texts, or the rows of CSV, .xlsx and Parquet files, "
        "of any length. Each gets one line."
    )
    parser.epilog = "Example: pipit classify test.csv --local ./model --keep id --out results.csv"
    add = parser.add_argument
    add("files", nargs="*", metavar="FILE", help="or a folder of them; - is standard input")
    add("--text", action="append", default=[], help="a text; may be repeated")
    remote.add_model_flag(parser)
    add("--local", metavar="MODEL", help="run this folder or hub id here, without a server")
    add("--out", type=Path, metavar="OUT.csv", help="write the results to this file")
    add("--overwrite", action="store_true", help="replace --out, if it is there")
    add("--keep", action="append", default=[], metavar="COLUMN", help="copy this column to --out")
    add("--on-error", choices=("fail", "skip"), default="fail", help="skip goes on past a bad item")
    add("--column", metavar="NAME", help="the table's column of texts, for a text classifier")
    add("--encoding", metavar="NAME", help="of a CSV file, such as cp1252 (default: UTF-8)")
    add(
        "--truncate",
        action=argparse.BooleanOptionalAction,
        help="cut a text that is too long (default: as the model is set)",
    )
    add("--top-k", type=int, metavar="N", help="labels to give (default: 3, and 1 with --out)")
    add("--logits", action="store_true", help="with --json, add the raw outputs")
    add("--no-progress", action="store_true", help="show no progress bar")
    remote.add_server_flags(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    if not (args.files or args.text):
        args.usage_error("give a FILE, or --text")
    if args.keep and not args.out:
        args.usage_error("--keep is for --out")
    if args.overwrite and not args.out:
        args.usage_error("--overwrite is for --out")
    if args.json and args.out:
        args.usage_error("--out writes CSV: for JSON, leave it out and redirect the output")
    if args.local and (args.url or args.model):
        args.usage_error("--local needs neither --url nor --model")
    if args.top_k is None:
        args.top_k = 0 if args.out else 3  # the likeliest label comes even with 0
    from pipit_server.cli.classify.job import classify_all  # slow to import

    return classify_all(args)
