"""Pipit without a server: a served model and the worker's loop, in the caller's own process."""

from pipit_server.library.language_model import LanguageModel
from pipit_server.library.one_pass import Classifier, Encoder

__all__ = ["Classifier", "Encoder", "LanguageModel"]
