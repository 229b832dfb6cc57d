"""A rank's recent calls, kept for longer than its ring keeps them, so that a divergence can be looked up."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from ccld_proto import tables

from . import _ring_format as layout
from ._node import CALLS_SENT_PER_COMMUNICATOR
from ._ring_format import Rows

# 10 s of a rank that makes 3,000 calls a second, in 1.3 MB. The analyzer asks within 3 s.
CALLS_KEPT = 32768
# Smaller reads are joined, so that a slow job's calls do not lie in thousands of pieces.
_CALLS_PER_PIECE = 1024
# A forged ring may name a new communicator in every record.
_MOST_AFTER_FAILURE = 4 * layout.COMMUNICATOR_COUNT


class Calls:
    def __init__(self) -> None:
        self._pieces: deque[Rows] = deque([np.empty(0, layout.CALL)])
        self._count = 0
        # By communicator, the first call made after a failure. A victim's clean-up is no departure from the others.
        self._after_failure: dict[int, int] = {}
        self._failed = False

    def add(self, records: Rows) -> Rows:
        """Returns the calls among these records that may be compared with other ranks'."""
        kinds, flags = records["kind"].copy(), records["flags"].copy()
        places = (kinds == layout.RECORD_CALL).nonzero()[0]
        finishes = ((kinds == layout.RECORD_FINISH) & (flags & layout.UNOBSERVABLE == 0)).nonzero()[0]
        successes = (flags[finishes] & layout.FAILED == 0).nonzero()[0]
        if len(successes):
            self._failed, self._after_failure = False, {}
            finishes = finishes[successes[-1] + 1 :]
        failed_at = -1 if self._failed else finishes[0] if len(finishes) else len(records)
        self._failed |= bool(len(finishes))
        calls, comparable = layout.as_calls(records, places), int(places.searchsorted(failed_at))
        for communicator, call in layout.tuples(calls[comparable:], "communicator", "call"):
            if len(self._after_failure) < _MOST_AFTER_FAILURE:
                self._after_failure.setdefault(communicator, call)
        self._keep(calls)
        return calls[:comparable]

    def _keep(self, calls: Rows) -> None:
        self._count += len(calls)
        if len(self._pieces[-1]) < _CALLS_PER_PIECE:
            calls = layout.joined(self._pieces.pop(), calls)
        self._pieces.append(calls)
        while self._count - len(self._pieces[0]) >= CALLS_KEPT:
            self._count -= len(self._pieces.popleft())
        if self._count > CALLS_KEPT:
            self._pieces[0], self._count = self._pieces[0][self._count - CALLS_KEPT :], CALLS_KEPT

    def between(self, communicator: int, after: int, last: int) -> Rows:
        return self._within([(communicator, 0, 0, after, last)])

    def latest(self, positions: Sequence[tuple[int, int, int]]) -> Rows:
        """For communicators with their counts of calls and settled calls: the last, and those around the settled one.

        A host may be far ahead of where its GPU is stuck.
        """
        whole, half = CALLS_SENT_PER_COMMUNICATOR, CALLS_SENT_PER_COMMUNICATOR // 2
        return self._within(
            [
                (number, settled - half, min(settled + half, calls), calls - whole, calls)
                for number, calls, settled in positions
            ]
        )

    def _within(self, wanted: Sequence[tuple[int, ...]]) -> Rows:
        """Each names a communicator with a slot of its own, and two stretches: after one call and up to another."""
        numbers = np.array([number for number, *_ in wanted], np.intp)
        bounds = np.zeros((layout.COMMUNICATOR_COUNT, 4), np.uint64)
        for number, *limits in wanted:
            end = self._after_failure.get(number, 2**64) - 1
            bounds[number % layout.COMMUNICATOR_COUNT] = [max(min(limit, end), 0) for limit in limits]
        rows = layout.joined(*self._pieces)
        calls, slots = rows["call"].copy(), (rows["communicator"] % layout.COMMUNICATOR_COUNT).astype(np.intp)
        after, last, later_after, later_last = (column.take(slots) for column in bounds.T)
        rows = rows.compress((calls > after) & (calls <= last) | (calls > later_after) & (calls <= later_last))
        rows = rows.compress(layout.belong(rows, numbers))
        rows = rows.take(np.lexsort((rows["call"], rows["communicator"])))
        # A call that the backend refused gave its number back, so the later record of a number stands.
        stands = np.ones(len(rows), bool)
        stands[:-1] = (rows["call"][:-1] != rows["call"][1:]) | (rows["communicator"][:-1] != rows["communicator"][1:])
        return layout.converted(rows.compress(stands), tables.OPERATION, hash="sequence", sequence="")
