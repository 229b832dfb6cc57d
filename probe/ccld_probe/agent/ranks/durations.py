"""Computes each operation's own time: its duration, less the time queued behind others in its communicator."""

from typing import NamedTuple

import numpy as np

from ccld_proto import codes

from ..ring import layout
from ..ring.layout import Rows

_ZERO = np.zeros(1, np.uint64)


class Predecessors:
    """Finds the operation before each one in the same communicator, even if that came in an earlier read."""

    def __init__(self) -> None:
        self._numbers: Rows = np.empty(0, np.uint32)
        self._latest: list[Rows] = []

    def of(self, numbers: Rows, *columns: Rows) -> list[Rows]:
        """Return each column's values for the preceding operations, or 0. `numbers` gives their communicators."""
        known = len(self._numbers)
        numbers = np.concatenate([self._numbers, numbers])
        # Narrow integers sort in linear time.
        order = numbers.astype(np.min_scalar_type(numbers.max(initial=0))).argsort(kind="stable")
        ordered = numbers[order]
        ends = (ordered[:-1] != ordered[1:]).nonzero()[0]
        # Indices start at 1, so that the first operation of a communicator points to the zero at index 0.
        indices = np.zeros(len(numbers), np.intp)
        indices[order[1:]] = order[:-1] + 1
        indices[order[ends + 1]] = 0
        last = np.sort(np.concatenate([order[ends], order[-1:]]))[-layout.COMMUNICATOR_COUNT :]
        earlier = self._latest or [_ZERO[:0]] * len(columns)
        padded = [np.concatenate([_ZERO, *parts]) for parts in zip(earlier, columns, strict=True)]
        self._numbers, self._latest = numbers[last], [column[1:][last] for column in padded]
        return [column[indices[known:]] for column in padded]


class Timed(NamedTuple):
    """The operations of one read that were timed by the rank's main clock (GPU or CPU), and their own times."""

    on_gpu: bool
    records: Rows
    own_ns: Rows
    overlap_unseen: bool = False  # any of them may have overlapped with computation, whatever its flags say


class OwnTimes:
    def __init__(self) -> None:
        self._on_gpu, self._predecessors = False, Predecessors()

    def of(self, records: Rows, communicators: Rows, *, after_loss: bool) -> Timed:
        """Return operations' durations less their queueing time. `after_loss` says that earlier ones were dropped."""
        on_gpu, records = on_main_clock(records, communicators)
        if after_loss or on_gpu != self._on_gpu:
            self._on_gpu, self._predecessors = on_gpu, Predecessors()
        ended_ns, was_busy_ns = self._predecessors.of(records["communicator"], records["end_ns"], records["busy_ns"])
        # A deferred operation keeps its communicator busy only while the rank waits for it.
        own_ns = np.minimum(durations_ns(records, ended_ns), growth(was_busy_ns, records["busy_ns"]))
        followed = bool((communicators["flags"] & codes.COMMUNICATOR_FOLLOWED).any())
        return Timed(on_gpu, records, own_ns, on_gpu and not followed)


def timed(records: Rows, kind: int = layout.RECORD_FINISH) -> Rows:
    """Return the finished operations whose timestamps are reliable."""
    return records.compress((records["kind"] == kind) & (records["flags"] & codes.UNTIMED == 0))


def on_main_clock(records: Rows, communicators: Rows) -> tuple[bool, Rows]:
    """Return whether the rank times any operation on the GPU. Also return those records if so, else the CPU's."""
    by_gpu = communicators["clock"] != 0
    on_gpu = bool(communicators["timed"][by_gpu].any())
    on_clock = layout.in_communicators(records, communicators["number"][by_gpu == on_gpu])
    return on_gpu, records if on_clock.all() else records.compress(on_clock)


def durations_ns(records: Rows, predecessor_end_ns: Rows) -> Rows:
    return growth(np.maximum(records["start_ns"], predecessor_end_ns), records["end_ns"])


def growth(before: Rows, after: Rows) -> Rows:
    """Return `after - before`, or 0 where that would wrap around. Threads can report slightly out of order."""
    return np.asarray(after - np.minimum(before, after))
