"""Transformers that answer in one pass: with a vector, or with a score for each label."""
