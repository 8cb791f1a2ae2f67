"""Models that generate text: what each computes, where its weights are, and the forward pass."""
