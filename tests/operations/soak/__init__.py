"""Overload, disconnects, bad input and crashes at once, with every answer checked."""
