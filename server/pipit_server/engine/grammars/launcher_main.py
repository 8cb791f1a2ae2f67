"""Forks a process for each grammar. Run it as a module, with a socket's descriptor as its argument.

It reads a pickled tokenizer and the EOS ids from standard input. Its children share its index of
the vocabulary, so one starts in milliseconds. It has no threads, which makes forking safe.
"""

import contextlib
import gc
import os
import pickle
import signal
import socket
import sys

from llguidance import LLTokenizer

from pipit_server.engine.grammars.matchers import Matchers, index_vocabulary
from pipit_server.engine.grammars.protocol import FORK, NUMBER
from pipit_server.engine.grammars.sandbox import serve_grammar
from pipit_server.engine.host import return_freed_memory


def main() -> None:
    gc.disable()  # a collection would copy the pages that the children share
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, no status can be read
    control = socket.socket(fileno=int(sys.argv[1]))
    index = index_vocabulary(pickle.load(sys.stdin.buffer), pickle.load(sys.stdin.buffer))
    Matchers(index, "json_schema", '{"type": "string"}')  # builds tables that all children need
    return_freed_memory()
    children: set[int] = set()
    try:
        with contextlib.suppress(ConnectionError):
            while (received := socket.recv_fds(control, NUMBER.size, 1))[0]:
                [command] = NUMBER.unpack(received[0])
                if command != FORK:
                    children.remove(command)
                    result = _reap(command)
                elif (result := _fork(control, received[1][0], index)) > 0:
                    children.add(result)
                control.sendall(NUMBER.pack(result))
    finally:
        for child in children:
            _reap(child)


def _fork(control: socket.socket, descriptor: int, index: LLTokenizer) -> int:
    with socket.socket(fileno=descriptor) as link:
        try:
            if child := os.fork():
                return child
        except OSError as error:
            return -(error.errno or 1)
        try:
            control.close()
            serve_grammar(link, index)
        finally:
            os._exit(0)


def _reap(child: int) -> int:
    """One that has ended already keeps its own status."""
    os.kill(child, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


if __name__ == "__main__":
    main()
