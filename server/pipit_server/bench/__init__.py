"""A load generator for any OpenAI-style server. It needs the standard library only."""
