"""`pipit serve`: its flags."""

import argparse
import asyncio
import logging
import os
import signal
from collections.abc import Callable
from functools import partial
from itertools import chain

from pydantic import BaseModel

from pipit_model.system import allow_many_open_files
from pipit_server.addresses import is_loopback
from pipit_server.cli.options import add_options
from pipit_server.config.options import OPTIONS
from pipit_server.config.settings import (
    DEFAULT_MODELS,
    Settings,
    SettingsError,
    load_settings,
    quieten_libraries,
)
from pipit_server.config.tls import Tls, load_tls
from pipit_server.logs import configure_logging

logger = logging.getLogger(__name__)

# The help's sections. Any option that they do not name is listed last, under tuning.
_EVERYDAY = "host", "port", "grpc_port", "api_key", "dtype", "context_length", "device", "on_demand"
_SECTIONS = {
    "how a model is read": ("base", "tokenizer", "chat_template", "tool_syntax", "truncate"),
    "access": ("api_key_file", "admin_key", "no_auth", "public_metrics", "cors_origin"),
    "TLS": ("tls_cert", "tls_key", "tls_client_ca"),
    "logs and traces": ("log_format", "log_requests", "otlp_endpoint"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [[NAME=]MODEL[@REVISION] ...] [options]"
    parser.description = (
        "Serve models over REST and gRPC. Example: pipit serve HuggingFaceTB/SmolLM2-135M-Instruct"
    )
    parser.epilog = "A flag beats the variable PIPIT_<FLAG>, which beats the config file."
    parser.add_argument(
        "models",
        nargs="*",
        default=[],
        metavar="[NAME=]MODEL[@REVISION]",
        help=f"Hugging Face ids or folders (default: {' '.join(DEFAULT_MODELS)})",
    )
    parser.add_argument("--config", metavar="FILE", help="TOML file of settings")
    add_options(parser, _EVERYDAY)
    for title, names in _SECTIONS.items():
        add_options(parser.add_argument_group(title), names)
    named = {*_EVERYDAY, *chain(*_SECTIONS.values())}
    tuning = parser.add_argument_group("tuning (the defaults suit most servers)")
    add_options(tuning, [name for name in OPTIONS if name not in named])
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until there are secrets to read again
    read = partial(load_settings, args.models, vars(args), os.environ)
    tls = load_tls(settings := read())
    configure_logging(settings.log_format)
    check_exposure(settings)
    quieten_libraries()
    if settings.log_format == "json":
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    allow_many_open_files()  # the usual 1,024 are fewer than one model's queue

    import uvloop

    uvloop.run(_start(settings, tls, read))


def check_exposure(settings: Settings) -> None:
    if is_loopback(settings.host):
        return
    if settings.admits_anyone and not settings.no_auth:
        admin = " (the admin key guards only the changing of models)" if settings.admin_key else ""
        raise SettingsError(
            f"anyone who can reach {settings.host} could use this server{admin}: set a key with "
            "PIPIT_API_KEY or --api-key-file, or pass --no-auth if something else keeps others out"
        )
    if (settings.api_key or settings.admin_key) and not settings.tls_cert:
        logger.warning("Keys cross the network in the clear: set --tls-cert, or use a TLS proxy.")


async def _start(settings: Settings, tls: Tls | None, read_again: Callable[[], Settings]) -> None:
    """The worker comes first, so that its imports run beside those of this process."""
    from pipit_server.engine.host import collect_seldom, default_threads
    from pipit_server.supervisor.worker_process import WorkerProcess

    signalled = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    threads = settings.threads or default_threads()
    worker = await WorkerProcess.start(settings.device, threads, settings.log_format)
    collect_seldom()  # collections would take a fifth of the time of the imports below
    BaseModel.model_config["defer_build"] = True  # FastAPI's own models are needed only for /docs
    try:
        from pipit_server.cli.lifecycle import serve

        await serve(settings, tls, worker, signalled, read_again)
    finally:
        await worker.kill()
