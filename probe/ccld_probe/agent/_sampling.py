"""Chooses which of a rank's records travel, so that the analyzer's work grows with ranks and not with operations."""

from collections.abc import Sequence

import numpy as np

from ccld_proto import tables

from . import _ring_format as layout
from ._durations import Predecessors, durations_ns
from ._ring_format import Rows

# Ten steps a second with two collectives each fit whole. Thinning leaves between half of this and all of it.
TIMINGS_PER_READ = 24
MARKS_PER_READ = 4


def strides(counts: Sequence[int], budget: int) -> list[int]:
    """For each of a rank's communicators, given its count of records in one read: a power of two.

    The records whose number is a multiple of it are sent, so any two ranks share the points of the larger stride.
    Timings count timed collectives and go by `sequence`; marks count calls and go by `call`.
    """
    if sum(counts) <= budget:
        return [1] * len(counts)
    share = _share(sorted(filter(None, counts)), budget)
    return [1 << (max(count - 1, 0) // share).bit_length() for count in counts]


def timings(records: Rows, predecessors: Predecessors) -> Rows:
    """From `timed` records."""
    function = records["function"].copy()
    places = ((function != layout.FUNCTION_SEND) & (function != layout.FUNCTION_RECV)).nonzero()[0]
    numbers = records["communicator"][places]
    (before_ns,) = predecessors.of(numbers, records["end_ns"][places])
    chosen = _choose(numbers, records["sequence"][places], TIMINGS_PER_READ)
    kept = records.take(places[chosen])
    rows = layout.converted(kept, tables.TIMING, clock_ns="end_ns", bytes="total_bytes", size="bytes")
    rows["duration_ns"] = durations_ns(kept, before_ns[chosen]) * (kept["flags"] & layout.DEFERRED == 0)
    return rows


def marks(calls: Rows, communicators: Rows) -> Rows:
    made = dict(layout.tuples(communicators, "number", "calls"))
    rows = layout.tuples(_thin(calls, "call", MARKS_PER_READ), "call", "sequence", "communicator")
    # A call that the backend refused gave its number back, so the later record of a number stands.
    latest = {(row[0], row[2]): (*row, 0, 0) for row in rows if row[0] <= made.get(row[2], 0)}
    return np.array(list(latest.values()), tables.MARK)


def _thin(records: Rows, counter: str, budget: int) -> Rows:
    return np.asarray(records.take(_choose(records["communicator"], records[counter], budget)))


def _choose(communicators: Rows, counters: Rows, budget: int) -> Rows:
    """The places of the multiples of each communicator's stride."""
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
    """The largest that fits, given that a communicator with fewer records keeps them all and leaves the rest."""
    for place, count in enumerate(counts):  # smallest first
        share = budget // (len(counts) - place)
        if count > share:
            break
        budget -= count
    return max(share, 1)
