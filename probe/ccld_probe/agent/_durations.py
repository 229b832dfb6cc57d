"""How long each operation took by itself, without the time that it queued behind another in its communicator."""

import numpy as np

from . import _ring_format as layout
from ._ring_format import Rows


class Predecessors:
    """Finds the record before each one in the same communicator, from one read to the next."""

    def __init__(self) -> None:
        self._latest: Rows = np.empty(0, layout.RECORD)

    def of(self, records: Rows) -> Rows:
        """All zeros where there is none."""
        rows = np.concatenate([self._latest, records])
        order = np.argsort(rows["communicator"], kind="stable")
        numbers = rows["communicator"][order]
        followed = np.flatnonzero(numbers[:-1] == numbers[1:])
        before = np.zeros(len(rows), layout.RECORD)
        before[order[followed + 1]] = rows[order[followed]]
        self._latest = rows[np.sort(np.delete(order, followed))[-layout.COMMUNICATOR_COUNT :]]
        return before[len(rows) - len(records) :]


def timed(records: Rows) -> Rows:
    """A mask of the finished operations whose times can be believed."""
    return np.asarray((records["kind"] == layout.RECORD_FINISH) & (records["flags"] & layout.UNTIMED == 0))


def durations_ns(records: Rows, before: Rows) -> Rows:
    return growth(np.maximum(records["start_ns"], before["end_ns"]), records["end_ns"])


def growth(before: Rows, after: Rows) -> Rows:
    """Never below zero, where unsigned numbers would wrap: threads report a little out of order."""
    return np.asarray(after - np.minimum(before, after))
