"""What the user says: typed with line editing and history, or read from a pipe."""

import contextlib
import io
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import cast


def read_messages(keeps_history: bool) -> Iterator[str]:
    if sys.stdin.isatty():
        return _typed(keeps_history)
    data = cast(io.BufferedReader, sys.stdin.buffer)
    return io.TextIOWrapper(data, json.detect_encoding(data.peek(4)[:4]), errors="replace")


def _typed(keeps_history: bool) -> Iterator[str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.history import FileHistory
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys, history = KeyBindings(), None
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    if keeps_history:
        state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
        with contextlib.suppress(OSError):  # a read-only home still gets this run's history
            (state / "pipit").mkdir(parents=True, exist_ok=True)
            (state / "pipit/chat_history").touch(0o600)
            history = FileHistory(state / "pipit/chat_history")
    output = create_output(always_prefer_tty=True)
    session = PromptSession[str](">>> ", history=history, key_bindings=keys, output=output)
    while True:
        try:
            yield session.prompt()
        except KeyboardInterrupt:  # it drops the line
            continue
        except EOFError:
            return
