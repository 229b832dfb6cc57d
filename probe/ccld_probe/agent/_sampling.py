"""Chooses which of a rank's records travel, so that the analyzer's work grows with ranks and not with operations."""

import numpy as np

from . import _ring_format as layout
from ._durations import Predecessors, durations_ns, timed
from ._ring_format import Rows

# Ten steps a second with two collectives each fit whole. Thinning leaves between half of this and all of it.
TIMINGS_PER_READ = 24
MARKS_PER_READ = 4


def timings(records: Rows, predecessors: Predecessors) -> list[tuple[int, ...]]:
    """Rows in the order of the columns of Timings."""
    collective = (records["function"] != layout.FUNCTION_SEND) & (records["function"] != layout.FUNCTION_RECV)
    records = records[timed(records) & collective]
    records["start_ns"] = records["end_ns"] - durations_ns(records, predecessors.of(records))
    kept = _thin(records, "sequence", TIMINGS_PER_READ)
    columns = ["communicator", "sequence", "end_ns", "busy_ns", "idle_ns", "total_bytes", "step", "function", "bytes"]
    durations = (kept["end_ns"] - kept["start_ns"]).tolist()
    return [(*row, duration) for row, duration in zip(kept[columns].tolist(), durations, strict=True)]


def marks(calls: Rows, communicators: Rows) -> list[tuple[int, ...]]:
    """Rows in the order of the columns of Marks."""
    made = dict(communicators[["number", "calls"]].tolist())
    rows = _thin(calls, "call", MARKS_PER_READ)[["communicator", "call", "sequence"]].tolist()
    # A call that the backend refused gave its number back, so the later record of a number stands.
    return list({row[:2]: row for row in rows if row[1] <= made.get(row[0], 0)}.values())


def _thin(records: Rows, counter: str, budget: int) -> Rows:
    """Keeps multiples of a power of two: whatever stride two ranks choose, they share the points of the larger."""
    if len(records) <= budget:
        return records
    _, which, counts = np.unique(records["communicator"], return_inverse=True, return_counts=True)
    # The largest share that fits, given that a communicator with fewer records keeps them all and leaves the rest.
    costs = np.minimum.outer(counts, np.arange(1, budget + 1)).sum(axis=0)
    share = max(int((costs <= budget).sum()), 1)
    strides = (2 ** np.ceil(np.log2(np.maximum(counts / share, 1)))).astype(np.uint64)
    # The slice matters only for a forged ring, whose numbers may all be such multiples.
    return np.asarray(records[records[counter] % strides[which] == 0][-2 * max(budget, len(counts)) :])
