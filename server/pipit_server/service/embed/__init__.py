"""The tasks of encoders: embedding, reranking and classifying texts."""
