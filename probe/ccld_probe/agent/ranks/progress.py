"""Tells a rank's progress from that of its background threads, whose heartbeat must not hide a stall."""

from typing import Any

import numpy as np

from ccld_proto import codes

from ..ring import layout
from ..ring.layout import Rows
from ..ring.reader import Ring

_COUNTERS = ["number", "calls", "submitted", "started", "completed", "timed", "untimed", "occupancy"]


class Progress:
    def __init__(self) -> None:
        self.activity = -1  # grows whenever any thread calls, starts, waits for or finishes anything
        self.value = -1  # the activity when the step last moved
        self._step: object = None  # what the step had done by then, if the rank has background communicators

    def read(self, ring: Ring, header: Any, communicators: Rows) -> bool:
        """Return whether the step has moved since the last read. `communicators` is a recent copy of the table."""
        activity = sum(int(header[counter]) for counter in ("records", "tickets", "transitions")) % 2**64
        if activity == self.activity:
            return False
        self.activity, earlier = activity, self._step
        self._step = _step_state(ring, header) if in_background(communicators).any() else None
        if earlier is not None and self._step == earlier:
            return False
        self.value = activity
        return True


def in_background(communicators: Rows) -> Rows:
    return np.asarray(communicators["flags"] & codes.COMMUNICATOR_BACKGROUND != 0)


def _step_state(ring: Ring, header: Any) -> object:
    communicators, peers = ring.communicators(header), ring.peers()
    own = communicators.compress(~in_background(communicators))
    transfers = peers.compress(layout.in_communicators(peers, own["number"]))
    return int(header["joins"]), int(header["joining"]), layout.tuples(own, "flags", *_COUNTERS), transfers.tobytes()
