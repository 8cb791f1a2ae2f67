"""`pipit serve`: its flags."""

import argparse
import asyncio
import contextlib
import os
import resource
import signal
from typing import Literal, get_args, get_origin

from pipit_server.config.options import OPTIONS
from pipit_server.config.settings import DEFAULT_MODELS, Settings, load_settings
from pipit_server.config.tls import Tls, load_tls
from pipit_server.logs import configure_logging


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "serve",
        help="serve models over REST and gRPC",
        description="Serve models over REST and gRPC.",
        epilog="A flag beats the variable PIPIT_<FLAG>, which beats the config file.",
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument(
        "models",
        nargs="*",
        default=[],
        metavar="[NAME=]MODEL[@REVISION]",
        help=f"Hugging Face ids or folders (default: {' '.join(DEFAULT_MODELS)})",
    )
    parser.add_argument("--config", metavar="FILE", help="TOML file of settings")
    for name, field in OPTIONS.items():
        flag, kind = f"--{name.replace('_', '-')}", field.annotation
        if kind is bool:
            parser.add_argument(flag, action="store_true", help=field.description)
            continue
        if get_origin(kind) is tuple:
            parser.add_argument(flag, action="append", metavar=name.upper(), help=field.description)
            continue
        default = "" if field.default is None else f" (default: {field.default})"
        if get_origin(kind) is Literal:
            metavar = "|".join(get_args(kind))
        else:
            metavar = name.upper() if str in (kind, *get_args(kind)) else "N"
        parser.add_argument(flag, metavar=metavar, help=f"{field.description}{default}")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    settings = load_settings(args.models, vars(args), os.environ)
    tls = load_tls(settings)
    configure_logging(settings.log_format)
    # Idle BLAS threads would compete with the engine, and gRPC's fork hooks only log noise here.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if settings.log_format == "json":
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    _allow_many_connections()

    import uvloop

    uvloop.run(_start(settings, tls))


async def _start(settings: Settings, tls: Tls | None) -> None:
    """The worker comes first, so that it imports torch while this process imports the rest."""
    from pipit_server.engine.host import default_threads
    from pipit_server.supervisor.worker_process import WorkerProcess

    signalled = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    worker = await WorkerProcess.start(settings.threads or default_threads(), settings.log_format)
    try:
        from pipit_server.cli.lifecycle import serve

        await serve(settings, tls, worker, signalled)
    finally:
        await worker.kill()


def _allow_many_connections() -> None:
    """The usual soft limit of 1024 open files is less than one model's queue."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # macOS names a limit that it will not grant
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
