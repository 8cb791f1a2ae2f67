"""Starts the worker, as `python -m pipit_server.engine.worker_main SOCKET_FD THREADS LOG_FORMAT`.

What ties its life to the front end's comes first, because importing torch takes seconds.
"""

import ctypes
import gc
import logging
import os
import signal
import socket
import sys

from pipit_server.logs import configure_logging

_PR_SET_PDEATHSIG = 1


def main() -> None:
    descriptor, threads, log_format = sys.argv[1:]
    # A service manager may signal the whole group, but the front end needs us in order to drain.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":
        # The closed socket ends us too, but not while we are stopped or stuck holding the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    configure_logging(log_format)
    try:
        gc.disable()  # importing makes a great many objects, and next to no garbage
        import torch

        from pipit_server.engine.worker import Worker

        torch.set_num_threads(int(threads))
        sys.setswitchinterval(0.0002)  # a step takes the GIL back after each of its many kernels
        gc.freeze()  # or each full collection walks all of torch, in the middle of a stream
        gc.enable()
        Worker(socket.socket(fileno=int(descriptor))).run()
    except BaseException:
        # After half a step neither the pages nor the device can be trusted, so start afresh.
        logging.getLogger("pipit_server.engine.worker").exception("The engine failed")
        os._exit(1)  # without waiting for other threads


if __name__ == "__main__":
    main()
