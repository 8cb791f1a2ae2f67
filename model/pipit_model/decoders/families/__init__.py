"""One file for each family of decoders: its config keys and its tensor names."""
