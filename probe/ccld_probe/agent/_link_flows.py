"""What a rank has sent to each member by NCCL's network steps, from its ring's link counters."""

import numpy as np

from ccld_proto import tables

from . import _ring_format as layout
from ._durations import growth
from ._ring_format import Rows

MOST_FLOWS = 16
NO_FLOWS = np.empty(0, tables.FLOW)
# The table is read a moment before the clock, so a send that it did not yet show may be older than that read.
_READ_SLACK_NS = 100_000_000
_NO_KEY = np.array([2**64 - 1], np.uint64)


class LinkFlows:
    def __init__(self, opened_ns: int) -> None:
        # Sorted, and ended by a key that no channel has, whose counts are all zero.
        self._keys = _NO_KEY
        # For each key: bytes, wire_ns and wire_since_ns as in the ring, and the time busy. That includes the send in
        # flight, which on a saturated link is most of the time that there is.
        self._counts: Rows = np.zeros((4, 1), np.uint64)
        self._read_ns = opened_ns

    def read(self, links: Rows, communicators: Rows, now_ns: int) -> Rows:
        """Those that have moved most since the last call."""
        sending = (links["route"] >> 31 == 0) & (links["bytes"] != 0)
        links = links.compress(sending & layout.belong(links, communicators["number"]))
        # The communicator, the peer and then the channel, so that a peer's channels sort together.
        routes = links["route"]
        keys = links["communicator"].astype(np.uint64) << 32 | (routes << 8 | routes >> 24)
        order = keys.argsort(kind="stable")
        keys, links = keys[order], links.take(order)
        places = self._keys.searchsorted(keys)
        before = self._counts.take(np.where(self._keys[places] == keys, places, -1), axis=1)
        busy_ns = np.maximum(self._busy_ns(before, links["wire_ns"], links["wire_since_ns"], now_ns), before[3])
        self._keys, self._read_ns = np.concatenate([keys, _NO_KEY]), now_ns
        self._counts = np.zeros((4, len(self._keys)), np.uint64)
        self._counts[:, :-1] = links["bytes"], links["wire_ns"], links["wire_since_ns"], busy_ns
        moved = growth(before[0], links["bytes"])
        return _flows(keys >> 8, order, moved, links["bytes"], busy_ns, now_ns) if moved.any() else NO_FLOWS

    def _busy_ns(self, before: Rows, wire_ns: Rows, since_ns: Rows, now_ns: int) -> Rows:
        _, wire_before_ns, since_before_ns, busy_before_ns = before
        elapsed_ns = max(now_ns - self._read_ns, 0)
        # If the total has grown, the writer has added this send to it and is about to clear the beginning.
        continued_ns = np.where(wire_ns == wire_before_ns, busy_before_ns + elapsed_ns, wire_ns)
        # The rank's clock may be another time namespace's. By ours, a new send began since the last read.
        in_flight_ns = np.uint64(now_ns) - since_ns
        begun_ns = np.where(in_flight_ns <= elapsed_ns + _READ_SLACK_NS, wire_ns + in_flight_ns, wire_ns)
        return np.where(since_ns == 0, wire_ns, np.where(since_ns == since_before_ns, continued_ns, begun_ns))


def _flows(peers: Rows, slots: Rows, moved: Rows, sizes: Rows, busy_ns: Rows, now_ns: int) -> Rows:
    """Adds up each peer's channels. Of peers that have moved alike, those that come first in the ring are kept."""
    firsts = layout.run_starts(peers)
    totals = np.add.reduceat(np.array([moved, np.ones_like(moved), sizes, busy_ns]), firsts, axis=1)
    first_slots = np.minimum.reduceat(np.where(moved, slots, layout.LINK_COUNT), firsts)
    most = np.lexsort((first_slots, ~totals[0]))[: min(int(np.count_nonzero(totals[0])), MOST_FLOWS)]
    flows, keys = np.zeros(len(most), tables.FLOW), peers[firsts[most]]
    flows["communicator"], flows["peer"], flows["clock_ns"] = keys >> 24, keys & 0xFFFFFF, now_ns
    flows["channels"], flows["bytes"], flows["busy_ns"] = totals[1:, most]
    return flows
