"""Each C kernel's time in a real step, beside the limits that bytes and arithmetic set."""
