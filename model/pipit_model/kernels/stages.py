"""A forward pass that lets other work come between its stages."""

from collections.abc import Generator
from typing import TypeVar

T = TypeVar("T")

Stages = Generator[None, None, T]  # it yields between two stages, and returns a T


def finished(stages: Stages[T]) -> T:
    """Runs all the stages without a pause."""
    try:
        while True:
            next(stages)
    except StopIteration as stop:
        result: T = stop.value
        return result
