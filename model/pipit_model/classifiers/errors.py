"""What an attempt to write a classifier can cause."""


class ExportError(Exception):
    """A module cannot be written as a classifier. The message names the layer or the cause."""
