"""A server's life: listen, load, announce, read its secrets again, and drain."""

import asyncio
import contextlib
import logging
import os
import signal
from collections.abc import Awaitable, Callable, Iterator
from functools import partial

from pipit_model.extras import missing_extra
from pipit_server.addresses import join_address
from pipit_server.cli import CommandError
from pipit_server.cli.banner import banner
from pipit_server.config.settings import Settings, SettingsError
from pipit_server.config.tls import Tls, load_tls
from pipit_server.engine.host import collect_seldom
from pipit_server.rest.server import RestServer
from pipit_server.rpc.server import RpcServer
from pipit_server.service.service import Service
from pipit_server.supervisor.supervisor import LoadError
from pipit_server.supervisor.worker_process import WorkerProcess

logger = logging.getLogger(__name__)


Transport = RestServer | RpcServer


async def serve(
    settings: Settings,
    tls: Tls | None,
    worker: WorkerProcess,
    signalled: asyncio.Event,
    read_again: Callable[[], Settings],
) -> None:
    service = Service(settings)
    with _tracing(service):
        await _run(service, tls, worker, signalled, read_again)


@contextlib.contextmanager
def _tracing(service: Service) -> Iterator[None]:
    if (endpoint := service.settings.otlp_endpoint) is None:
        yield
        return
    try:
        from pipit_server.service.tracing import Tracing
    except ImportError:
        raise CommandError(missing_extra("--otlp-endpoint", "tracing")) from None
    with contextlib.closing(Tracing(endpoint, service.version)) as tracing:
        service.tracker.observers.append(tracing.record)
        yield


async def _run(
    service: Service,
    tls: Tls | None,
    worker: WorkerProcess,
    signalled: asyncio.Event,
    read_again: Callable[[], Settings],
) -> None:
    settings, transports = service.settings, list[Transport]()
    try:
        await service.supervisor.start(worker)
        transports.append(await _listen(RestServer, service, tls, settings.port, "--port"))
        transports.append(await _listen(RpcServer, service, tls, settings.grpc_port, "--grpc-port"))
        renew = partial(_renew_secrets, service, transports, read_again)
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, renew)
        logger.info("Loading %s", ", ".join(model.name for model in settings.models))
        if await _unless(signalled, service.catalogue.load_all()):
            collect_seldom()
            _announce(service, *(transport.port for transport in transports))
            await signalled.wait()
            signalled.clear()
            logger.info("Finishing the open requests; signal again to stop at once")
            await _unless(signalled, service.drain())
    except LoadError as error:
        raise CommandError(str(error)) from None
    finally:
        await service.supervisor.stop()
        await asyncio.gather(*(transport.stop() for transport in transports))


def _renew_secrets(
    service: Service, transports: list[Transport], read_again: Callable[[], Settings]
) -> None:
    """All of them, or none."""
    try:
        tls = load_tls(settings := read_again())
        for name in ("api_key", "tls_cert", "tls_client_ca"):
            if bool(getattr(settings, name)) != bool(getattr(service.settings, name)):
                raise SettingsError(f"switching `{name}` on or off needs a restart")
    except SettingsError as error:
        logger.error("The keys and certificates stay as they were: %s", error)
        return
    service.take_keys_from(settings)
    for transport in transports:
        transport.tls = tls
    certificates = " and the certificates" if tls else ""
    logger.info("Read the API keys (%d)%s again", len(settings.api_key), certificates)


def _announce(service: Service, port: int, grpc_port: int) -> None:
    if service.settings.log_format == "json":
        where = {"host": service.settings.host, "port": port, "grpc_port": grpc_port}
        logger.info("Ready", extra={"fields": where | service.info()})
    else:
        print(banner(service, port, grpc_port), flush=True)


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
