"""The engines. Each is a plain object with `add`, `abort` and `step`."""
