"""Models as tensors: checkpoints, the decoder, sampling and kernels.

Importing this package does not import torch, because the server's front end reads checkpoints
and tokenizes without it.
"""
