"""The errors that a model's files can cause."""


class CheckpointError(Exception):
    """A model cannot be used. The message names the file and the cause."""


class HubDown(CheckpointError):
    """The hub cannot be reached, and the cache does not have the answer."""
