"""One file for each family of encoders. Each turns a config into a body and its head."""
