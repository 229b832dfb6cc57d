"""Chooses which of a rank's records travel, so that the analyzer's work grows with ranks and not with operations."""

import numpy as np

from . import _ring_format as layout
from ._durations import Predecessors, durations_ns
from ._ring_format import Rows

# Ten steps a second with two collectives each fit whole. Thinning leaves between half of this and all of it.
TIMINGS_PER_READ = 24
MARKS_PER_READ = 4
_TIMING_COLUMNS = (
    "communicator",
    "sequence",
    "end_ns",
    "busy_ns",
    "idle_ns",
    "total_bytes",
    "step",
    "function",
    "bytes",
)


def timings(records: Rows, predecessors: Predecessors) -> list[tuple[int, ...]]:
    """From `timed` records, rows in the order of the columns of Timings."""
    function = records["function"].copy()
    places = ((function != layout.FUNCTION_SEND) & (function != layout.FUNCTION_RECV)).nonzero()[0]
    numbers = records["communicator"][places]
    (before_ns,) = predecessors.of(numbers, records["end_ns"][places])
    chosen = _choose(numbers, records["sequence"][places], TIMINGS_PER_READ)
    kept = records.take(places[chosen])
    durations = durations_ns(kept, before_ns[chosen]).tolist()
    return list(zip(*(kept[name].tolist() for name in _TIMING_COLUMNS), durations, strict=True))


def marks(calls: Rows, communicators: Rows) -> list[tuple[int, ...]]:
    """Rows in the order of the columns of Marks."""
    made = dict(layout.tuples(communicators, "number", "calls"))
    rows = layout.tuples(_thin(calls, "call", MARKS_PER_READ), "communicator", "call", "sequence")
    # A call that the backend refused gave its number back, so the later record of a number stands.
    return list({row[:2]: row for row in rows if row[1] <= made.get(row[0], 0)}.values())


def _thin(records: Rows, counter: str, budget: int) -> Rows:
    return np.asarray(records.take(_choose(records["communicator"], records[counter], budget)))


def _choose(communicators: Rows, counters: Rows, budget: int) -> Rows:
    """The places of multiples of a power of two: whatever stride two ranks choose, they share the larger's points."""
    if len(counters) <= budget:
        return np.arange(len(counters))
    which = communicators.astype(np.intp)
    if which.max() >= layout.COMMUNICATOR_COUNT:
        which = np.unique(which, return_inverse=True)[1]
    counts = np.bincount(which).tolist()
    used = sorted(filter(None, counts))
    share = _share(used, budget)
    low_bits = np.array([(1 << ((count - 1) // share).bit_length()) - 1 for count in counts], counters.dtype)
    # The slice matters only for a forged ring, whose numbers may all be such multiples.
    return np.asarray((counters & low_bits[which] == 0).nonzero()[0][-2 * max(budget, len(used)) :])


def _share(counts: list[int], budget: int) -> int:
    """The largest that fits, given that a communicator with fewer records keeps them all and leaves the rest."""
    for place, count in enumerate(counts):  # smallest first
        share = budget // (len(counts) - place)
        if count > share:
            break
        budget -= count
    return max(share, 1)
