"""`pipit list`, `pull`, `inspect` and `cache`: the commands on this machine's model files."""

import argparse
import json
import time
from functools import partial

from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.checkpoint.lora import Adapter
from pipit_model.checkpoint.offline import cached_repos
from pipit_model.checkpoint.source import locating
from pipit_model.checkpoint.summaries import format_bytes, format_table
from pipit_model.weight_cache import folder
from pipit_server.cli import CommandError
from pipit_server.cli.options import add_options
from pipit_server.cli.remote import harmless
from pipit_server.config.settings import load_settings
from pipit_server.kinds import checkpoint_type, open_checkpoint

_TITLE_BYTES = 1 << 16


def add_pull_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", metavar="MODEL[@REVISION]")
    add_options(parser, ["base"])
    parser.set_defaults(run=pull)


def pull(args: argparse.Namespace) -> None:
    base = vars(args).get("base")
    for model in args.models:
        with locating(model, partial(checkpoint_type, other_base=base), refresh=True) as found:
            if adapter := Adapter.find(found, base):
                adapter.locate_base(checkpoint_type, refresh=True)
        print(f"{model} is in {found}")


def add_list_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "`pipit serve --on-demand` offers these. SIZE is that of a model's files."
    parser.set_defaults(run=list_downloads)


def list_downloads(args: argparse.Namespace) -> None:
    from pipit_server.service.listing import list_downloaded

    rows, refusals = [["MODEL", "KIND", "PARAMETERS", "SIZE"]], []
    for hub_id in cached_repos():
        try:
            _, model = list_downloaded(load_settings([hub_id], {}, {}).models[0])
        except (CheckpointError, OSError) as error:
            refusals.append(f"{hub_id} cannot be served: {error}")
        else:
            sizes = f"{model.checkpoint.parameters:,}", format_bytes(model.file_bytes)
            rows.append([hub_id, model.kind, *sizes])
    table = format_table(rows) if rows[1:] else ["No model is ready: `pipit pull` downloads one."]
    print(harmless("\n".join([*table, *[""] * bool(refusals), *refusals]).lstrip("\n")))


def add_inspect_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder, a Hugging Face id, or digits")
    add_options(parser, ["base"])
    parser.set_defaults(run=inspect)


def inspect(args: argparse.Namespace) -> None:
    _, checkpoint = open_checkpoint(args.model, vars(args).get("base"))
    print(f"{args.model}: " + "\n".join(checkpoint.summary()))


def add_cache_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "PIPIT_CACHE_DIR moves the cache, and PIPIT_CACHE_GIB sets its size."
    parser.add_argument("action", nargs="?", default="list", choices=("list", "clear"))
    parser.set_defaults(run=list_or_clear_cache)


def list_or_clear_cache(args: argparse.Namespace) -> None:
    try:
        where, entries = folder.location(), folder.entries()
        total = format_bytes(sum(entry.size for entry in entries))
        if args.action == "clear":
            for entry in entries:
                entry.path.unlink(missing_ok=True)
            print(f"Removed {total} from {where}")
            return
        print(f"{where} holds {total} of at most {format_bytes(folder.capacity())}")
    except OSError as error:
        raise CommandError(f"cannot {args.action} the weight cache: {error}") from None
    if rows := [_row(entry) for entry in entries if entry.path.suffix != folder.HASH_SUFFIX]:
        print("\n".join(format_table([["MODEL", "DTYPE", "LAST USED", "SIZE"], *rows[::-1]])))


def _row(entry: folder.Entry) -> list[str]:
    try:
        with folder.open_entry(entry.path.name) as file:
            source, dtype = json.loads(file.readline(_TITLE_BYTES))
    except (OSError, ValueError, TypeError):
        source, dtype = f"{entry.path.name} (unreadable)", ""
    if entry.path.suffix != folder.WEIGHTS_SUFFIX:
        source = f"{source} (unfinished)"
    used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used))
    return [harmless(str(source)), harmless(str(dtype)), used, format_bytes(entry.size)]
