"""Packed weights on disk, so that a second start need not quantise them again."""
