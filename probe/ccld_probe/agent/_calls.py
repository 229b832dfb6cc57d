"""A rank's recent calls, kept for longer than its ring keeps them, so that a divergence can be looked up."""

from collections import deque

import numpy as np

from ccld_proto.v1 import telemetry_pb2 as wire

from . import _ring_format as layout
from ._ring_format import Rows

# 10 s of a rank that makes 3,000 calls a second, in 1.3 MB. The analyzer asks within 3 s.
_CALLS_KEPT = 32768
# Smaller reads are joined, so that a slow job's calls do not lie in thousands of pieces.
_CALLS_PER_PIECE = 1024
_FIELDS = ["communicator", "function", "dtype", "flags", "peer", "bytes", "call", "sequence"]


class Calls:
    def __init__(self) -> None:
        self._pieces: deque[Rows] = deque([np.empty(0, layout.CALL)])
        self._count = 0
        # The communicators in each piece, once asked: a standstill asks about each of up to 512.
        self._held: list[set[int]] = []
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
            self._after_failure.setdefault(communicator, call)
        self._keep(calls)
        return calls[:comparable]

    def _keep(self, calls: Rows) -> None:
        self._count, self._held = self._count + len(calls), []
        if len(self._pieces[-1]) < _CALLS_PER_PIECE:
            calls = layout.joined(self._pieces.pop(), calls)
        self._pieces.append(calls)
        while self._count - len(self._pieces[0]) >= _CALLS_KEPT:
            self._count -= len(self._pieces.popleft())
        if self._count > _CALLS_KEPT:
            self._pieces[0], self._count = self._pieces[0][self._count - _CALLS_KEPT :], _CALLS_KEPT

    def between(self, communicator: int, after: int, last: int) -> list[wire.Operation]:
        last = min(last, self._after_failure.get(communicator, last + 1) - 1)
        if last <= max(after, 0):
            return []
        self._held = self._held or [set(piece["communicator"].tolist()) for piece in self._pieces]
        pieces = [piece for piece, held in zip(self._pieces, self._held, strict=True) if communicator in held]
        if not pieces:
            return []
        rows = layout.joined(*(piece.compress(piece["communicator"] == communicator) for piece in pieces))
        rows = rows.compress((rows["call"] > max(after, 0)) & (rows["call"] <= last))
        names = [*_FIELDS[:-1], "hash"]
        # A call that the backend refused gave its number back, so the later record of a number stands.
        latest = {row[-2]: row for row in layout.tuples(rows, *_FIELDS)}
        return [wire.Operation(**dict(zip(names, row, strict=True))) for row in latest.values()]
