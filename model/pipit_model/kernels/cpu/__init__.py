"""The CPU backend: C kernels in csrc/, and the Python that hands arrays to them."""
