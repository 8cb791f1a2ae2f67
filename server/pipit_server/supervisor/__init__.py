"""The front end's half of the link to the worker: start, watch, restart and replay."""
