"""A server's life: listen, load, announce, and drain on a signal."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
from collections.abc import Awaitable, Callable
from typing import Protocol

from pipit_server.addresses import join_address
from pipit_server.cli.banner import banner
from pipit_server.cli.errors import CommandError
from pipit_server.service.service import Service
from pipit_server.service.supervisor import LoadError
from pipit_server.settings import Settings

logger = logging.getLogger(__name__)


class Transport(Protocol):
    port: int

    async def start(self) -> None: ...
    async def stop(self) -> None: ...


async def serve(settings: Settings) -> None:
    signalled = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    service, transports = Service(settings), list[Transport]()
    try:
        await service.supervisor.start()
        # Only now, so that the worker imports torch meanwhile.
        from pipit_server.rest.server import RestServer
        from pipit_server.rpc.server import RpcServer

        transports.append(await _listen(RestServer, service, settings.port, "--port"))
        transports.append(await _listen(RpcServer, service, settings.grpc_port, "--grpc-port"))
        logger.info("Loading %s", ", ".join(model.name for model in settings.models))
        if await _unless(signalled, service.load_models()):
            gc.freeze()  # spares streams the pauses of walking what will never be freed
            print(banner(service, *(transport.port for transport in transports)), flush=True)
            await signalled.wait()
            signalled.clear()
            logger.info("Finishing the open requests; signal again to stop at once")
            await _unless(signalled, service.drain())
    except LoadError as error:
        raise CommandError(str(error)) from None
    finally:
        await service.supervisor.stop()
        await asyncio.gather(*(transport.stop() for transport in transports))


async def _listen(
    build: Callable[[Service], Transport], service: Service, port: int, flag: str
) -> Transport:
    try:
        transport = build(service)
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
