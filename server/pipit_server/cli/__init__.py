"""The `pipit` command. All subcommands are loaded at each start, so they import the rest late."""


class CommandError(Exception):
    """Shown as one line, with exit code 1 and no traceback."""
