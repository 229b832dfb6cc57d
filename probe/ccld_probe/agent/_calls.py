"""A rank's recent calls, kept for longer than its ring keeps them, so that a divergence can be looked up."""

import numpy as np
from numpy.lib.recfunctions import repack_fields

from ccld_proto.v1 import telemetry_pb2 as wire

from . import _ring_format as layout
from ._ring_format import Rows

# 10 s of a rank that makes 3,000 calls a second, in 1.1 MB. The analyzer asks within 3 s.
_CALLS_KEPT = 32768
_FIELDS = ["communicator", "function", "dtype", "flags", "peer", "bytes", "call", "sequence"]


class Calls:
    def __init__(self) -> None:
        self._rows: Rows = repack_fields(np.empty(0, layout.RECORD)[_FIELDS])
        # By communicator, the first call made after a failure. A victim's clean-up is no departure from the others.
        self._after_failure: dict[int, int] = {}
        self._failed = False

    def add(self, records: Rows) -> Rows:
        """Returns the calls among these records that may be compared with other ranks'."""
        calls = np.flatnonzero(records["kind"] == layout.RECORD_CALL)
        finishes = np.flatnonzero(
            (records["kind"] == layout.RECORD_FINISH) & (records["flags"] & layout.UNOBSERVABLE == 0)
        )
        successes = finishes[records["flags"][finishes] & layout.FAILED == 0]
        if len(successes):
            self._failed, self._after_failure = False, {}
            finishes = finishes[finishes > successes[-1]]
        failed_at = -1 if self._failed else finishes[0] if len(finishes) else len(records)
        self._failed |= bool(len(finishes))
        for communicator, call in records[calls[calls > failed_at]][["communicator", "call"]].tolist():
            self._after_failure.setdefault(communicator, call)
        self._rows = np.concatenate([self._rows, repack_fields(records[calls][_FIELDS])])[-_CALLS_KEPT:]
        return np.asarray(records[calls[calls <= failed_at]])

    def between(self, communicator: int, after: int, last: int) -> list[wire.Operation]:
        last = min(last, self._after_failure.get(communicator, last + 1) - 1)
        rows = self._rows[self._rows["communicator"] == communicator]
        rows = rows[(rows["call"] > max(after, 0)) & (rows["call"] <= max(last, 0))]
        names = [*_FIELDS[:-1], "hash"]
        # A call that the backend refused gave its number back, so the later record of a number stands.
        latest = {row[-2]: row for row in rows.tolist()}
        return [wire.Operation(**dict(zip(names, row, strict=True))) for row in latest.values()]
