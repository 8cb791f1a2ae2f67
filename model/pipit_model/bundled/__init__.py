"""Models that ship inside the package."""

from pathlib import Path


def digits_folder() -> Path:
    """An MLP for 8x8 handwritten digits, given as rows of 64 numbers from 0 to 16."""
    return Path(__file__).parent / "digits"
