"""Samples the records that go to the analyzer, so that its work grows with ranks and not with operations."""

from collections.abc import Sequence

import numpy as np

from ccld_proto import codes, tables

from ..ring import layout
from ..ring.layout import Rows
from .durations import Predecessors, durations_ns

# Enough for ten steps a second with two collectives each. Sampling keeps from half of this to all of it.
TIMINGS_PER_READ = 24
MARKS_PER_READ = 4


def strides(counts: Sequence[int], budget: int) -> list[int]:
    """Return a sampling stride, a power of two, for each communicator, given its number of records in one read.

    The agent sends the records whose number is a multiple of the stride, so any two ranks both send the multiples of
    the larger stride. Timings are numbered by `sequence`, and marks by `call`.
    """
    if sum(counts) <= budget:
        return [1] * len(counts)
    share = _share(sorted(filter(None, counts)), budget)
    return [1 << (max(count - 1, 0) // share).bit_length() for count in counts]


def timings(records: Rows, predecessors: Predecessors) -> Rows:
    """Return TIMING rows for a sample of the collectives among these finished operations."""
    function = records["function"].copy()
    indices = ((function != codes.SEND) & (function != codes.RECV)).nonzero()[0]
    numbers = records["communicator"][indices]
    (before_ns,) = predecessors.of(numbers, records["end_ns"][indices])
    chosen = _choose(numbers, records["sequence"][indices], TIMINGS_PER_READ)
    kept = records.take(indices[chosen])
    rows = layout.converted(kept, tables.TIMING, clock_ns="end_ns", bytes="total_bytes", size="bytes")
    rows["duration_ns"] = durations_ns(kept, before_ns[chosen]) * (kept["flags"] & codes.DEFERRED == 0)
    return rows


def marks(calls: Rows, communicators: Rows) -> Rows:
    """Return MARK rows for a sample of calls: the rolling hashes by which the analyzer detects a mismatch."""
    made = dict(layout.tuples(communicators, "number", "calls"))
    rows = layout.tuples(_thin(calls, "call", MARKS_PER_READ), "call", "sequence", "communicator")
    # A call that the backend refused does not use up its number, so keep the later of two such records.
    latest = {(row[0], row[2]): (*row, 0, 0) for row in rows if row[0] <= made.get(row[2], 0)}
    return np.array(list(latest.values()), tables.MARK)


def _thin(records: Rows, counter: str, budget: int) -> Rows:
    return np.asarray(records.take(_choose(records["communicator"], records[counter], budget)))


def _choose(communicators: Rows, counters: Rows, budget: int) -> Rows:
    """Return the indices of the records whose counter is a multiple of their communicator's stride."""
    if len(counters) <= budget:
        return np.arange(len(counters))
    which = communicators.astype(np.intp)
    if which.max() >= layout.COMMUNICATOR_COUNT:
        which = np.unique(which, return_inverse=True)[1]
    counts = np.bincount(which).tolist()
    low_bits = np.array(strides(counts, budget), counters.dtype) - 1
    # The slice matters only for a forged ring, whose numbers may all be such multiples.
    return np.asarray((counters & low_bits[which] == 0).nonzero()[0][-2 * max(budget, len(counts) - counts.count(0)) :])


def _share(counts: list[int], budget: int) -> int:
    """Return the max records for one communicator. Those with fewer leave their unused budget to the others."""
    for index, count in enumerate(counts):  # smallest first
        share = budget // (len(counts) - index)
        if count > share:
            break
        budget -= count
    return max(share, 1)
