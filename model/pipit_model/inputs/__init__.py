"""Tables and pictures as a network's inputs, in serving and training alike. No torch."""
