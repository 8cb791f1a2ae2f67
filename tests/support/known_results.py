"""Writes the checksums that the C kernels are held to at each load."""

import json

from pipit_model.kernels.cpu.backend import CpuKernels, variants
from pipit_model.kernels.cpu.known_results import STORED, checksums, key
from pipit_model.kernels.formats import ValueRanges, suited_formats


def all_checksums(variant):
    formats = {
        key(weights): weights
        for has_large_keys in (False, True)
        for weights in suited_formats(ValueRanges(has_large_keys=has_large_keys)).values()
    }
    return {name: checksums(CpuKernels(weights, 1, variant)) for name, weights in formats.items()}


if __name__ == "__main__":
    STORED.write_text(json.dumps(all_checksums(variants()[0]), indent=1) + "\n")
