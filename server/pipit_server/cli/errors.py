"""How a command fails."""


class CommandError(Exception):
    """Shown as one line, with exit code 1 and no traceback."""
