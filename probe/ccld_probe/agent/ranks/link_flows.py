"""The bytes and busy time of a rank's NCCL network sends to each peer, from the link counters in its ring."""

import numpy as np

from ccld_proto import tables

from ..ring import layout
from ..ring.layout import Rows
from .durations import growth

MAX_FLOWS = 16
NO_FLOWS = np.empty(0, tables.FLOW)
# The table is read just before the clock, so a send that it misses may be slightly older than that read.
_READ_SLACK_NS = 100_000_000
_NO_KEY = np.array([2**64 - 1], np.uint64)


class LinkFlows:
    def __init__(self, opened_ns: int) -> None:
        # Sorted, and ended by a key that no channel has, whose counts are all zero.
        self._keys = _NO_KEY
        # For each key: bytes, wire_ns and wire_since_ns as in the ring, then the busy time. That includes the send in
        # flight, which on a saturated link is most of it.
        self._counts: Rows = np.zeros((4, 1), np.uint64)
        self._read_ns = opened_ns

    def read(self, links: Rows, communicators: Rows, now_ns: int) -> Rows:
        """Return FLOW rows for the peers to which the rank has sent the most bytes since the previous call."""
        sending = (links["route"] >> 31 == 0) & (links["bytes"] != 0)
        links = links.compress(sending & layout.in_communicators(links, communicators["number"]))
        # The communicator, the peer and then the channel, so that a peer's channels sort together.
        routes = links["route"]
        keys = links["communicator"].astype(np.uint64) << 32 | (routes << 8 | routes >> 24)
        order = keys.argsort(kind="stable")
        keys, links = keys[order], links.take(order)
        indices = self._keys.searchsorted(keys)
        before = self._counts.take(np.where(self._keys[indices] == keys, indices, -1), axis=1)
        busy_ns = np.maximum(self._busy_ns(before, links["wire_ns"], links["wire_since_ns"], now_ns), before[3])
        self._keys, self._read_ns = np.concatenate([keys, _NO_KEY]), now_ns
        self._counts = np.zeros((4, len(self._keys)), np.uint64)
        self._counts[:, :-1] = links["bytes"], links["wire_ns"], links["wire_since_ns"], busy_ns
        moved = growth(before[0], links["bytes"])
        return _flows(keys >> 8, order, moved, links["bytes"], busy_ns, now_ns) if moved.any() else NO_FLOWS

    def _busy_ns(self, before: Rows, wire_ns: Rows, since_ns: Rows, now_ns: int) -> Rows:
        _, wire_before_ns, since_before_ns, busy_before_ns = before
        elapsed_ns = max(now_ns - self._read_ns, 0)
        # If the total has grown, the probe has already added this send and is about to clear its start time.
        continued_ns = np.where(wire_ns == wire_before_ns, busy_before_ns + elapsed_ns, wire_ns)
        # The rank may be in another time namespace, so trust a start time only if it is after the last read.
        in_flight_ns = np.uint64(now_ns) - since_ns
        begun_ns = np.where(in_flight_ns <= elapsed_ns + _READ_SLACK_NS, wire_ns + in_flight_ns, wire_ns)
        return np.where(since_ns == 0, wire_ns, np.where(since_ns == since_before_ns, continued_ns, begun_ns))


def _flows(peers: Rows, slots: Rows, moved: Rows, sizes: Rows, busy_ns: Rows, now_ns: int) -> Rows:
    """Sum each peer's channels, and return the busiest peers. Ties go to the peer that comes first in the ring."""
    firsts = layout.run_starts(peers)
    totals = np.add.reduceat(np.array([moved, np.ones_like(moved), sizes, busy_ns]), firsts, axis=1)
    first_slots = np.minimum.reduceat(np.where(moved, slots, layout.LINK_COUNT), firsts)
    busiest = np.lexsort((first_slots, ~totals[0]))[: min(int(np.count_nonzero(totals[0])), MAX_FLOWS)]
    flows, keys = np.zeros(len(busiest), tables.FLOW), peers[firsts[busiest]]
    flows["communicator"], flows["peer"], flows["clock_ns"] = keys >> 24, keys & 0xFFFFFF, now_ns
    flows["channels"], flows["bytes"], flows["busy_ns"] = totals[1:, busiest]
    return flows
