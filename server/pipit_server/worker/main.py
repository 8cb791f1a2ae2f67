"""Starts the worker, as `python -m pipit_server.worker.main SOCKET_FD DEVICE LOG_FORMAT`.

It first makes sure that it will end with the front end, because its imports can take seconds.
"""

import gc
import logging
import os
import pickle
import signal
import socket
import sys
import threading
from collections.abc import Callable
from importlib import import_module
from pkgutil import resolve_name
from typing import BinaryIO

from pipit_model.system import Confinement
from pipit_server.kinds import KINDS
from pipit_server.logs import configure_logging, trace_without_message
from pipit_server.worker.messages import HEADER, Command, frame

logger = logging.getLogger("pipit_server.worker")


def main() -> None:
    descriptor, device, log_format = sys.argv[1:]
    # A service manager may signal the whole group, but the front end needs us in order to drain.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    Confinement()  # the closed socket ends us too, but not while we are stopped or stuck
    configure_logging(log_format)
    try:
        gc.disable()  # importing makes a great many objects, and next to no garbage
        _import_ahead(device)
        from pipit_server.engine.host import collect_seldom
        from pipit_server.worker.loop import Worker

        sys.setswitchinterval(0.0002)  # a step takes the GIL back after each of its many kernels
        collect_seldom()
        gc.enable()
        worker, link = Worker(), socket.socket(fileno=int(descriptor))
        threading.Thread(target=_read, args=(link, worker.send), daemon=True).start()
        while True:
            for event in worker.turn():
                try:
                    link.sendall(frame(event))
                except ConnectionError:
                    os._exit(0)
    except BaseException:
        # After half a step neither the pages nor the device can be trusted, so start afresh.
        logger.exception("The engine failed")
        os._exit(1)  # without waiting for other threads


def _import_ahead(device: str) -> None:
    """What a load is likely to need, while the front end is still opening the first model."""
    from pipit_model.extras import has_torch
    from pipit_model.kernels.devices import may_choose_gpu

    if may_choose_gpu(device) and has_torch():
        import_module("pipit_model.kernels.torch_selection")
    resolve_name(KINDS[-1].engine)  # the usual kind's, which shares most modules with the others


def _read(link: socket.socket, obey: Callable[[Command], None]) -> None:
    """Passes commands on. When the socket closes it ends the process, even during a step."""
    status = 0  # the front end is gone
    try:
        with link.makefile("rb") as stream:
            while True:
                [size] = HEADER.unpack(_read_exactly(stream, HEADER.size))
                for command in pickle.loads(_read_exactly(stream, size)):
                    obey(command)
    except ConnectionError:
        pass
    except BaseException as error:
        status = 1
        logger.error("The engine could not read a command:\n%s", trace_without_message(error))
    finally:
        os._exit(status)


def _read_exactly(stream: BinaryIO, size: int) -> bytes:
    if len(data := stream.read(size)) < size:
        raise ConnectionError
    return data


if __name__ == "__main__":
    main()
