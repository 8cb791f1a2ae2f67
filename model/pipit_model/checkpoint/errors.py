"""The one error that a model's files can cause."""


class CheckpointError(Exception):
    """A model cannot be used. The message names the file and the cause."""
