"""A rank's recent calls, kept longer than the ring keeps them, so that the analyzer can locate a mismatch."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from ccld_proto import codes, tables

from ..ring import layout
from ..ring.layout import Rows
from .node import CALLS_SENT_PER_COMMUNICATOR

# 10 s of a rank that makes 3,000 calls a second, in 1.3 MB. The analyzer asks within 3 s.
CALLS_KEPT = 32768
# Small reads are merged, so that a slow job's calls are not spread over thousands of arrays.
_CALLS_PER_PIECE = 1024
# A forged ring may name a new communicator in every record.
_MAX_AFTER_FAILURE = 4 * layout.COMMUNICATOR_COUNT

# An answer for at least this many calls also has the latest sends and receives, so that it shows the rank's pattern.
_TRANSFERS_KEPT = 512


class CallHistory:
    def __init__(self) -> None:
        self._pieces: deque[Rows] = deque([np.empty(0, layout.CALL)])
        self._count = self._total = 0
        self._transfers: Rows = np.empty(0, layout.CALL)  # finished ones; `sequence` is as in `between`
        # By communicator, the first call after a failure. Calls made in clean-up must not count as a mismatch.
        self._after_failure: dict[int, int] = {}
        self._failed = False

    def add(self, records: Rows) -> Rows:
        """Store the calls among these records, and return those made before any failure, which ranks can compare."""
        kinds, flags = records["kind"].copy(), records["flags"].copy()
        indices = (kinds == layout.RECORD_CALL).nonzero()[0]
        finishes = ((kinds == layout.RECORD_FINISH) & (flags & codes.UNOBSERVABLE == 0)).nonzero()[0]
        successes = (flags[finishes] & codes.FAILED == 0).nonzero()[0]
        if len(successes):
            self._failed, self._after_failure = False, {}
            finishes = finishes[successes[-1] + 1 :]
        failed_at = -1 if self._failed else finishes[0] if len(finishes) else len(records)
        self._failed |= bool(len(finishes))
        calls, comparable = layout.as_calls(records, indices), int(indices.searchsorted(failed_at))
        for communicator, call in layout.tuples(calls[comparable:], "communicator", "call"):
            if len(self._after_failure) < _MAX_AFTER_FAILURE:
                self._after_failure.setdefault(communicator, call)
        self._keep_transfers(records, kinds, indices)
        self._keep(calls)
        return calls[:comparable]

    def _keep_transfers(self, records: Rows, kinds: Rows, calls: Rows) -> None:
        """Store the finished sends and receives. `calls` has the indices of the records that are collective calls."""
        indices = ((kinds == layout.RECORD_FINISH) & (records["call"] == 0)).nonzero()[0][-_TRANSFERS_KEPT:]
        if len(indices):
            rows = layout.converted(layout.as_calls(records, indices), layout.CALL)
            rows["sequence"] = 2 * (self._total + calls.searchsorted(indices)) + 1
            rows = rows.compress(
                np.isin(rows["function"], (codes.SEND, codes.RECV)) & (rows["flags"] & codes.UNTIMED == 0)
            )
            self._transfers = layout.joined(self._transfers, rows)[-_TRANSFERS_KEPT:]

    def _keep(self, calls: Rows) -> None:
        self._count, self._total = self._count + len(calls), self._total + len(calls)
        if len(self._pieces[-1]) < _CALLS_PER_PIECE:
            calls = layout.joined(self._pieces.pop(), calls)
        self._pieces.append(calls)
        while self._count - len(self._pieces[0]) >= CALLS_KEPT:
            self._count -= len(self._pieces.popleft())
        if self._count > CALLS_KEPT:
            self._pieces[0], self._count = self._pieces[0][self._count - CALLS_KEPT :], CALLS_KEPT

    def between(self, communicator: int, after: int, last: int) -> Rows:
        """Return a communicator's calls. In a long answer, `sequence` orders them among all of the rank's calls."""
        if last - after < _TRANSFERS_KEPT:
            return self._within([(communicator, 0, 0, after, last)])
        transfers = self._transfers.compress(self._transfers["communicator"] == communicator)
        calls = self._within([(communicator, 0, 0, after, last)], ordered=True)
        return layout.joined(calls, layout.converted(transfers, tables.OPERATION))

    def latest(self, positions: Sequence[tuple[int, int, int]]) -> Rows:
        """Return the last calls of each communicator, and the calls around its highest completed ("settled") call.

        Each position is a communicator's number, call count and settled call. Both windows are needed, because the CPU
        may have made many calls beyond the one on which the GPU is stuck.
        """
        count, half = CALLS_SENT_PER_COMMUNICATOR, CALLS_SENT_PER_COMMUNICATOR // 2
        return self._within(
            [
                (number, settled - half, min(settled + half, calls), calls - count, calls)
                for number, calls, settled in positions
            ]
        )

    def _within(self, wanted: Sequence[tuple[int, ...]], *, ordered: bool = False) -> Rows:
        """Return the calls in two windows for each communicator, given as (number, after, last, after, last)."""
        numbers = np.array([number for number, *_ in wanted], np.intp)
        bounds = np.zeros((layout.COMMUNICATOR_COUNT, 4), np.uint64)
        for number, *limits in wanted:
            end = self._after_failure.get(number, 2**64) - 1
            bounds[number % layout.COMMUNICATOR_COUNT] = [max(min(limit, end), 0) for limit in limits]
        rows = layout.joined(*self._pieces)
        calls, slots = rows["call"].copy(), (rows["communicator"] % layout.COMMUNICATOR_COUNT).astype(np.intp)
        after, last, later_after, later_last = (column.take(slots) for column in bounds.T)
        places = ((calls > after) & (calls <= last) | (calls > later_after) & (calls <= later_last)).nonzero()[0]
        places = places[layout.in_communicators(rows.take(places), numbers)]
        places = places[np.lexsort((calls[places], rows["communicator"][places]))]
        rows = rows.take(places)
        # A call that the backend refused does not use up its number, so keep the later of two such records.
        keep = np.ones(len(rows), bool)
        keep[:-1] = (rows["call"][:-1] != rows["call"][1:]) | (rows["communicator"][:-1] != rows["communicator"][1:])
        found = layout.converted(rows.compress(keep), tables.OPERATION, hash="sequence", sequence="")
        if ordered:
            found["sequence"] = 2 * (places[keep] + self._total - self._count + 1)
        return found
