"""Tokenizers, chat templates and tool calls. Nothing here imports torch."""
