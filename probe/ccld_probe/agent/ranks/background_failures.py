"""Remembers the failed operations of background threads. Training may learn of one only at its next checkpoint."""

import numpy as np

from ccld_proto import codes

from ..ring import layout
from ..ring.layout import Rows
from .progress import in_background

# A failure breaks its communicator, so the first few say all.
_FAILURES_KEPT = 16


class BackgroundFailures:
    def __init__(self) -> None:
        self.records: Rows = np.empty(0, layout.RECORD)

    def add(self, records: Rows, communicators: Rows) -> None:
        """Add one read's records. A failure is forgotten once its communicator works again, or serves the step."""
        aside = records.compress(records["kind"] == layout.RECORD_BACKGROUND)
        if not (len(aside) or len(self.records)):
            return
        # An operation that has no end was cut short by the rank's own clean-up.
        failed = aside.compress((aside["flags"] & codes.FAILED != 0) & (aside["end_ns"] > 0))
        working = aside["communicator"][aside["flags"] & codes.UNTIMED == 0]
        kept = layout.joined(self.records.compress(~np.isin(self.records["communicator"], working)), failed)
        numbers = communicators["number"][in_background(communicators)]
        self.records = kept.compress(layout.in_communicators(kept, numbers))[:_FAILURES_KEPT]
