"""How a benchmark fails."""


class BenchError(Exception):
    """The run gives no figure that can be trusted. The message is one line that says why."""
