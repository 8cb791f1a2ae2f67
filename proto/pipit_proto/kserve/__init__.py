"""The Open Inference Protocol. tritonclient defines the same names, so import only one of them."""
