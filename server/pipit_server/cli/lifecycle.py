"""A server's life: listen, load, announce, read its secrets again, and drain."""

import asyncio
import contextlib
import logging
import os
import signal
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

from pipit_model.extras import missing_extra
from pipit_server.addresses import join_address, reached_at
from pipit_server.cli import CommandError
from pipit_server.config.settings import Settings, SettingsError
from pipit_server.config.tls import Tls, load_tls
from pipit_server.engine.host import collect_seldom
from pipit_server.sandbox.launcher import kill_launchers
from pipit_server.service.service import Service
from pipit_server.supervisor.worker_process import WorkerProcess

if TYPE_CHECKING:
    from pipit_server.rest.server import RestServer
    from pipit_server.rpc.server import RpcServer
    from pipit_server.service.tracing import Tracing

logger = logging.getLogger(__name__)

Transport: TypeAlias = "RestServer | RpcServer"

_HEAD_START_SECONDS = 0.5


async def serve(
    settings: Settings,
    tls: Tls | None,
    worker: WorkerProcess,
    signalled: asyncio.Event,
    read_again: Callable[[], Settings],
) -> None:
    service, transports = Service(settings), list[Transport]()
    tracing = _start_tracing(service, settings.otlp_endpoint) if settings.otlp_endpoint else None
    await service.supervisor.start(worker)
    loading = asyncio.create_task(service.catalogue.load_all())
    begun = asyncio.create_task(service.supervisor.has_begun_loading.wait())
    try:
        # The first model is opened first, so that the worker packs it while the transports are
        # imported. If it has to be downloaded, they do not wait, since they answer the probes.
        await asyncio.wait(
            [loading, begun], timeout=_HEAD_START_SECONDS, return_when=asyncio.FIRST_COMPLETED
        )
        rest, rpc = await asyncio.to_thread(_import_transports)
        transports.append(await _listen(rest, service, tls, settings.port, "--port"))
        transports.append(await _listen(rpc, service, tls, settings.grpc_port, "--grpc-port"))
        renew = partial(_renew_secrets, service, transports, read_again)
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, renew)
        if settings.models:
            logger.info("Loading %s", ", ".join(model.name for model in settings.models))
        if await _unless(signalled, loading):
            collect_seldom()
            _announce(service, *(transport.port for transport in transports))
            await signalled.wait()
            signalled.clear()
            logger.info("Finishing the open requests; signal again to stop at once")
            await _unless(signalled, service.drain())
    finally:
        loading.cancel()
        await service.supervisor.stop()
        service.tracker.abandon_calls("the server is shutting down")
        kill_launchers()
        await asyncio.gather(*(transport.stop() for transport in transports))
        if tracing:
            tracing.close()


def _import_transports() -> tuple[type[Transport], type[Transport]]:
    from pipit_server.rest.server import RestServer
    from pipit_server.rpc.server import RpcServer

    return RestServer, RpcServer


def _start_tracing(service: Service, endpoint: str) -> "Tracing":
    try:
        from pipit_server.service.tracing import Tracing
    except ImportError:
        raise CommandError(missing_extra("--otlp-endpoint", "tracing")) from None
    tracing = Tracing(endpoint, service.version)
    service.tracker.observers.append(tracing.record)
    return tracing


def _renew_secrets(
    service: Service, transports: list[Transport], read_again: Callable[[], Settings]
) -> None:
    """Reads the keys and certificates again. If any is at fault, none of them changes."""
    try:
        tls = load_tls(settings := read_again())
        for name in ("api_key", "tls_cert", "tls_client_ca"):
            if bool(getattr(settings, name)) != bool(getattr(service.settings, name)):
                raise SettingsError(f"switching `{name}` on or off needs a restart")
    except SettingsError as error:
        logger.error("The keys and certificates stay as they were: %s", error)
        return
    service.access.set_keys(settings.api_key, settings.admin_key)  # open calls are not affected
    for transport in transports:
        transport.tls = tls
    certificates = " and the certificates" if tls else ""
    logger.info("Read the API keys (%d)%s again", len(settings.api_key), certificates)


def _announce(service: Service, port: int, grpc_port: int) -> None:
    if service.settings.log_format == "json":
        where = {"host": service.settings.host, "port": port, "grpc_port": grpc_port}
        logger.info("Ready", extra={"fields": where | service.info()})
    else:
        print(_banner(service, port, grpc_port), flush=True)


def _banner(service: Service, port: int, grpc_port: int) -> str:
    """Says that the server is ready, and what to try first."""
    info, host = service.info(), reached_at(service.settings.host)
    url = f"{'https' if service.settings.tls_cert else 'http'}://{join_address(host, port)}"
    rows = [("model", _describe(model)) for model in info["models"] if not model["on_demand"]]
    if service.settings.on_demand:
        count = len(info["models"]) - len(rows)
        rows.append(("models", f"{count} on demand, which `pipit models` lists"))
    rows.append(("device", f"{info['device']}, {info['threads']} threads"))
    if info["kernels"]:
        promise = "reproducible" if info["deterministic"] else "NOT reproducible"
        rows.append(("kernels", f"{info['kernels']}; seeded replies are {promise} under load"))
    rows += [
        ("REST", f"{url}  (playground at /, also /docs and /metrics)"),
        ("gRPC", join_address(host, grpc_port)),
    ]
    table = "\n".join(f"  {title:<8}{text}" for title, text in rows)
    variable = "${PIPIT_API_KEY%%,*}" if service.access.has_several_keys else "$PIPIT_API_KEY"
    key = f' -H "Authorization: Bearer {variable}"' if service.access.needs_key else ""
    models = service.catalogue.models
    first = max(models, key=lambda model: model.has_kv_cache, default=None)  # text, if any
    example = f"curl {url}{first.example if first else '/v1/models'}{key}"
    return f"\nPipit {info['version']} is ready.\n{table}\n\nTry:\n  {example}\n"


def _describe(model: dict[str, object]) -> str:
    context = f", context {model['context_length']}" if model.get("context_length") else ""
    draft = f", draft {model['draft']}" if model.get("draft") else ""
    return f"{model['name']}: {model['parameters']:,} parameters, {model['dtype']}{context}{draft}"


async def _listen(
    build: type[Transport], service: Service, tls: Tls | None, port: int, flag: str
) -> Transport:
    try:
        transport = build(service, tls)
    except OSError as error:
        address = join_address(service.settings.host, port)
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise CommandError(f"cannot listen on {address}: {cause}; see --host and {flag}") from None
    await transport.start()
    return transport


async def _unless(signalled: asyncio.Event, work: Awaitable[None]) -> bool:
    """Do the work unless a signal comes first. True if it was done."""
    task, waiting = asyncio.ensure_future(work), asyncio.ensure_future(signalled.wait())
    await asyncio.wait([task, waiting], return_when=asyncio.FIRST_COMPLETED)
    waiting.cancel()
    task.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await task
    return not task.cancelled()
