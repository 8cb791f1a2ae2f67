"""The CPU backend: C kernels in csrc/, and the Python that hands tensors to them."""
