"""Trains an MLP on a table, or a CNN on a folder of pictures."""
