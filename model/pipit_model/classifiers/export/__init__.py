"""From a torch module to a classifier's folder."""
