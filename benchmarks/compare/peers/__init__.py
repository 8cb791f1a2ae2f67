"""Code that runs in the peers' own Python, where Pipit is not installed."""
