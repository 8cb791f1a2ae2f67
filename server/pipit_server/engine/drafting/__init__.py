"""Speculative decoding with a draft model, which runs inside the engine of the model it serves."""
