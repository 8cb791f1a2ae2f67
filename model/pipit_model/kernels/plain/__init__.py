"""A backend on torch's own operations, for a GPU on which the Triton kernels cannot run."""
