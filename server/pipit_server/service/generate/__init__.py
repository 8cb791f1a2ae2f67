"""Language models in the front end: text in, a stream of deltas out."""
