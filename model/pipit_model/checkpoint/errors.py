"""The errors that a model's files can cause."""


class CheckpointError(Exception):
    """A model cannot be used. The message names the file and the cause."""


class HubDown(CheckpointError):
    """The cache does not say whether a file exists, and the hub cannot be asked."""
