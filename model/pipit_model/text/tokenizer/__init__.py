"""Text to token ids and back, from a model's own files and without torch."""

from pipit_model.text.tokenizer.tokenizer import TextError, Tokenizer

__all__ = ["TextError", "Tokenizer"]
