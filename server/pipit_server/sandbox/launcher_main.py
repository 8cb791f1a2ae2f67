"""Forks children on request. Run it with a socket's descriptor and a `prepare` function's name.

The children share what it has imported and built, so one starts in milliseconds. It has no threads,
which makes forking safe. It ends, with its children, when the other end of its socket closes.
"""

import contextlib
import gc
import os
import signal
import socket
import sys
from collections.abc import Callable
from pkgutil import resolve_name

from pipit_server.sandbox.launcher import FORK, NUMBER
from pipit_server.sandbox.limits import confine

Serve = Callable[[socket.socket], None]


def main() -> None:
    gc.disable()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, no status can be read
    control = socket.socket(fileno=int(sys.argv[1]))
    serve: Serve = resolve_name(sys.argv[2])()
    gc.freeze()  # or a child's collections would copy the pages that it shares
    children: set[int] = set()
    try:
        with contextlib.suppress(ConnectionError):
            while (received := socket.recv_fds(control, NUMBER.size, 1))[0]:
                [command] = NUMBER.unpack(received[0])
                if command != FORK:
                    children.remove(command)
                    result = _reap(command)
                elif (result := _fork(control, received[1][0], serve)) > 0:
                    children.add(result)
                control.sendall(NUMBER.pack(result))
    finally:
        for child in children:
            _reap(child)


def _fork(control: socket.socket, descriptor: int, serve: Serve) -> int:
    with socket.socket(fileno=descriptor) as link:
        try:
            if child := os.fork():
                return child
        except OSError as error:
            return -(error.errno or 1)
        try:
            control.close()
            confine()
            gc.enable()
            serve(link)
        except MemoryError:
            os.abort()  # as Rust and C++ do, so one exit status means a lack of memory
        finally:
            os._exit(0)


def _reap(child: int) -> int:
    """Kills a child and gives its exit status, which is unchanged if it had ended already."""
    os.kill(child, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


if __name__ == "__main__":
    main()
