"""How many answers a small model gets right, with and without a grammar, and by its sampling."""
