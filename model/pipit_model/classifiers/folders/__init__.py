"""The folders that a classifier can come in: Pipit's own, and ResNets."""
