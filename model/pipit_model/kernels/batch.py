"""One step's work as flat int32 tensors: T tokens of B sequences, with no padding."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Adapters:
    """Whose low-rank changes each row gets. A number unknown to a matrix changes nothing."""

    by_row: Tensor  # [T]
    present: tuple[int, ...]  # on the host


@dataclass(frozen=True)
class Batch:
    """A GPU's kernels also take padding: empty sequences, and tokens after the last sequence."""

    positions: Tensor  # [T] each token's place in its sequence, plus `short_length` in a long one
    slots: Tensor  # [T] where its key and value go: page * PAGE_TOKENS + offset
    query_start: Tensor  # [B + 1] sequence b owns tokens query_start[b] to query_start[b + 1]
    kv_len: Tensor  # [B] tokens that the sequence has in the cache once these are stored
    block_table: Tensor  # [B, W] its pages in order; entries past kv_len are never read
    sample_at: Tensor  # [S] the tokens whose successors are wanted, ascending but for padding
    # No sequence has more tokens than this in the batch. On the host, so that a GPU launch can be
    # sized without waiting for the device.
    max_query_len: int
    adapters: Adapters | None = None


@dataclass(frozen=True, eq=False)
class Sequences:
    """Whole sequences, end to end."""

    starts: Tensor  # [B + 1] on the host; sequence b owns tokens starts[b] to starts[b + 1]
