"""The gated delta rule on torch's own operations."""

from collections import defaultdict

import torch
from torch import Tensor
from torch.nn import functional

from pipit_model.kernels.batch import Batch
from pipit_model.kernels.definitions import NO_SLOT, DeltaNet
from pipit_model.kernels.recurrence import DeltaRule, RecurrentSlots


class TorchRecurrence:
    device: torch.device
    scan_tokens = 1  # how many to take at once; a GPU needs more, or launches take all its time

    def new_slots(self, slots: int, sizes: DeltaNet) -> RecurrentSlots:
        tensors = (torch.empty(slots, *shape, device=self.device) for shape in sizes.slot_shapes)
        return RecurrentSlots(*tensors)

    def delta_rule(self, x: Tensor, slots: RecurrentSlots, batch: Batch, rule: DeltaRule) -> Tensor:
        starts, table = batch.query_start.tolist(), batch.recurrence
        plans = [[NO_SLOT, 0]] * len(batch.kv_len) if table is None else table.tolist()
        # Sequences that touch only their working slot run together, and the rest in order.
        groups = defaultdict[object, list[int]](list)
        for b, plan in enumerate(plans):
            is_private = plan[0] != NO_SLOT and plan[2:5:2] == [plan[0], NO_SLOT]
            groups[(starts[b + 1] - starts[b], *plan[1::2]) if is_private else b].append(b)
        out = torch.empty(len(x), rule.sizes.values, device=self.device)
        for group in groups.values():
            rows = torch.tensor([range(starts[b], starts[b + 1]) for b in group], device=x.device)
            out[rows] = self._advance(x[rows].float(), slots, [plans[b] for b in group], rule)
        return out

    def _advance(
        self, x: Tensor, slots: RecurrentSlots, plans: list[list[int]], rule: DeltaRule
    ) -> Tensor:
        """x [N, T, features] of sequences whose plans differ only in their slots."""
        sizes, (source, replayed, *saves) = rule.sizes, plans[0]
        sources, *targets = torch.tensor(plans, device=x.device).T[::2]  # each [N]
        gates, inputs = x.split_with_sizes([sizes.values, sizes.inputs], -1)
        if source == NO_SLOT:
            state, past = (x.new_zeros(len(x), *shape) for shape in sizes.slot_shapes)
        else:
            state, past = slots.matrices[sources], slots.inputs[sources]
        inputs = torch.cat([past[:, : sizes.taps - 1 + replayed], inputs], 1)
        operands = _operands(inputs, rule)

        outputs, done = [], 0
        stops = [(targets[n], saves[2 * n + 1]) for n, slot in enumerate(saves[::2]) if slot >= 0]
        for target, count in [*stops, (None, replayed + x.shape[1])]:
            for first in range(done, count, self.scan_tokens):
                run = slice(first, min(first + self.scan_tokens, count))
                scan = _one_token if run.stop == first + 1 else _many_tokens
                output, state = scan(state, *(operand[:, :, run] for operand in operands))
                outputs.append(output)
            done = count
            if target is not None:
                kept = inputs[:, count : count + past.shape[1]]
                slots.matrices[target], slots.inputs[target, : kept.shape[1]] = state, kept
        heads = torch.cat(outputs, 2)[:, :, replayed:].transpose(1, 2)  # [N, T, heads, value_dim]
        normed = functional.rms_norm(heads, [sizes.value_dim], rule.norm_weight, rule.norm_epsilon)
        return normed.flatten(2) * functional.silu(gates)


def _operands(inputs: Tensor, rule: DeltaRule) -> list[Tensor]:
    """Queries, keys, values, strengths and log decays, each [N, value_heads, tokens, size]."""
    sizes, heads = rule.sizes, rule.sizes.value_heads
    windows = inputs[..., : sizes.channels].unfold(1, sizes.taps, 1)  # [N, tokens, channels, taps]
    mixed = functional.silu((windows * rule.taps.T).sum(-1))
    queries, keys, values = mixed.split_with_sizes([sizes.keys, sizes.keys, sizes.values], -1)
    strengths, decays = inputs[:, sizes.taps - 1 :, sizes.channels :].chunk(2, -1)

    def unit(x: Tensor) -> Tensor:
        x = x.unflatten(2, (sizes.key_heads, -1)).repeat_interleave(heads // sizes.key_heads, 2)
        return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)

    operands = (
        unit(queries) * sizes.key_dim**-0.5,
        unit(keys),
        values.unflatten(2, (heads, -1)),
        strengths.sigmoid()[..., None],
        (-rule.decay_rate * functional.softplus(decays + rule.decay_bias))[..., None],
    )
    return [operand.transpose(1, 2) for operand in operands]


def _one_token(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, strength: Tensor, log_decay: Tensor
) -> tuple[Tensor, Tensor]:
    """The definition: the state fades, and what it recalls for the key moves toward the value."""
    state = state * log_decay.exp()
    state = state + key.mT * (strength * (value - key @ state))
    return query @ state, state


def _many_tokens(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, strength: Tensor, log_decay: Tensor
) -> tuple[Tensor, Tensor]:
    """The same for a run. Each correction depends on the earlier ones, in a triangular system."""
    so_far = log_decay.cumsum(2)
    fading = (so_far - so_far.mT).tril().exp().tril()  # [.., t, s]: what is left at t of token s
    errors = strength * (value - so_far.exp() * (key @ state))
    overlaps = strength * fading * (key @ key.mT)
    corrections = torch.linalg.solve_triangular(overlaps, errors, upper=False, unitriangular=True)
    output = so_far.exp() * (query @ state) + (fading * (query @ key.mT)) @ corrections
    state = so_far[:, :, -1:].exp() * state + (key.mT * fading[:, :, -1:]) @ corrections
    return output, state
