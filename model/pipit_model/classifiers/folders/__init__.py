"""The folders that a classifier can come in: Pipit's format, and ResNets."""
