"""One step's work as flat int32 arrays: T tokens of B sequences, with no padding."""

from dataclasses import dataclass, replace

from pipit_model.kernels.arrays import Array, Arrays, HostArray


@dataclass(frozen=True)
class Adapters:
    """Whose low-rank changes each row gets. A number unknown to a matrix changes nothing."""

    by_row: Array  # [T]
    present: tuple[int, ...]  # on the host


@dataclass(frozen=True)
class Batch:
    """A GPU's kernels also take padding: empty sequences, and tokens after the last sequence."""

    positions: Array  # [T] each token's place in its sequence, plus `short_length` in a long one
    slots: Array  # [T] where its key and value go: page * PAGE_TOKENS + offset
    query_start: Array  # [B + 1] sequence b owns tokens query_start[b] to query_start[b + 1]
    kv_len: Array  # [B] tokens that the sequence has in the cache once these are stored
    block_table: Array  # [B, W] its pages in order; entries past kv_len are never read
    sample_at: Array  # [S] the tokens whose successors are wanted, ascending but for padding
    # No sequence has more tokens than this in the batch. On the host, so that a GPU launch can be
    # sized without waiting for the device.
    max_query_len: int
    adapters: Adapters | None = None
    # [B, RECURRENCE_COLUMNS] for recurrent mixers. A row has the slot to start from or NO_SLOT, and
    # how many of that slot's guesses to replay. Then come pairs, in order: a slot to save the state
    # in, and after how many replayed and fed tokens. None starts from nothing and saves nothing.
    recurrence: Array | None = None
    # For layers with a sliding window, if they have a pool of their own: other slots and pages.
    windowed: "Batch | None" = None

    def with_window_pages(self, slots: Array, block_table: Array) -> "Batch":
        return replace(self, windowed=replace(self, slots=slots, block_table=block_table))

    def sampled_only(self, arrays: Arrays) -> "Batch":
        """For layers that store nothing: each token at `sample_at` as a sequence that decodes."""
        kept, adapters, ends = self.sample_at, self.adapters, self.query_start[1:]
        sequences = arrays.searchsorted(ends, kept)  # [S]
        counting = arrays.arange(len(kept) + 1)
        return replace(
            self,
            positions=self.positions[kept],
            slots=self.slots[kept],
            query_start=counting,
            kv_len=self.kv_len[sequences] - ends[sequences] + kept + 1,
            block_table=self.block_table[sequences],
            sample_at=counting[:-1],
            max_query_len=1,
            adapters=adapters and replace(adapters, by_row=adapters.by_row[kept]),
            windowed=self.windowed and self.windowed.sampled_only(arrays),
        )


@dataclass(frozen=True, eq=False)
class Sequences:
    """Whole sequences, end to end."""

    starts: HostArray  # [B + 1]; sequence b owns tokens starts[b] to starts[b + 1]
