"""Trains an MLP on a table, a CNN on pictures, or a new head on a pretrained model."""
