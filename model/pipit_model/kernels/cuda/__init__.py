"""The kernels in Triton. No launch reads the device, so a whole step can be captured in a graph.

Triton compiles a kernel again for each integer argument that is 1 or a multiple of 16. Arguments
that change from step to step are therefore listed in `do_not_specialize`.
"""
