"""The `pipit` command. Each module adds its own subcommands, and imports heavy things late."""


class CommandError(Exception):
    """Shown as one line, with exit code 1 and no traceback."""
