"""Runs a classifier on any backend, without an engine."""

import numpy as np
import torch

from pipit_model.classifiers.network import ClassifierNetwork
from pipit_model.kernels.definitions import CPU
from pipit_model.kernels.selection import choose_kernels


def network_of(checkpoint, kernels=None):
    """A function from items to their logits, as a tensor."""
    network = ClassifierNetwork(checkpoint, kernels or choose_kernels(CPU, "float32", 2))
    return lambda items: torch.as_tensor(network(np.asarray(items)))
