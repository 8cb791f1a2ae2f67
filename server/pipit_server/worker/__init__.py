"""The process that owns the device and every model on it."""
