"""What any backend's gated delta rule must do."""

from dataclasses import replace

import torch

from pipit_model.kernels.definitions import NO_SLOT, RECURRENCE_COLUMNS
from pipit_model.kernels.recurrence import DeltaRule
from tests.support.kernel_cases import assert_agrees, ints, noise, ragged_batch


def random_rule(sizes, device):
    """Its heads forget at rates from a thousandth of their state a token to nearly all."""
    rates = torch.logspace(-3, 1, sizes.value_heads)
    weights = noise(sizes.taps, sizes.channels), rates, noise(len(rates)), noise(sizes.value_dim)
    return DeltaRule(sizes, *(weight.to(device) for weight in weights), 1e-6)


def padded(plan):
    return plan + [NO_SLOT, 0] * ((RECURRENCE_COLUMNS - len(plan)) // 2)


def two_steps(backend, sizes):
    """Two sequences of the same tokens. The second starts from a snapshot that the first saves in
    the same step. The first has five guesses, of which the next step replays three."""
    device, slots = backend.device, backend.new_slots(3, sizes)
    slots.matrices.fill_(torch.nan), slots.inputs.fill_(torch.nan)
    x, rule = noise(90, sizes.values + sizes.inputs).to(device), random_rule(sizes, device)

    def step(spans, plans):
        table = ints([padded(plan) for plan in plans], device)
        batch = replace(ragged_batch(spans, device)[0], recurrence=table)
        return backend.delta_rule(torch.cat([x[a:b] for a, b in spans]), slots, batch, rule)

    return (
        step([(0, 80), (16, 21)], [[NO_SLOT, 0, 2, 16, 0, 75], [2, 0, 1, 5]]),
        step([(78, 79), (21, 22)], [[0, 3, 0, 4], [1, 0, 1, 1]]),
    )


def check_delta_rule(kernels, tolerance, sizes):
    assert_agrees(kernels, lambda backend: two_steps(backend, sizes), tolerance)
