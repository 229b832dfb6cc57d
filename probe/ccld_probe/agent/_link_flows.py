"""What a rank has sent to each member by NCCL's network steps, from its ring's link counters."""

import heapq
from collections import defaultdict

from ccld_proto.v1 import telemetry_pb2 as wire

from . import _ring_format as layout
from ._ring_format import Rows

MOST_FLOWS = 16
# The table is read a moment before the clock, so a send that it did not yet show may be older than that read.
_READ_SLACK_NS = 100_000_000

# Bytes, wire_ns and wire_since_ns as in the ring, and the time busy. That includes the send in flight, which on a
# saturated link is most of the time that there is. It is a plain tuple because a node has thousands.
_Channel = tuple[int, int, int, int]
_UNUSED: _Channel = 0, 0, 0, 0


class LinkFlows:
    def __init__(self, opened_ns: int) -> None:
        self._channels: dict[tuple[int, int], _Channel] = {}
        self._read_ns = opened_ns

    def read(self, links: Rows, communicators: Rows, now_ns: int) -> list[wire.Flow]:
        """Those that have moved most since the last call."""
        sending = (links["route"] >> 31 == 0) & (links["bytes"] != 0)
        links = links.compress(sending & layout.belong(links, communicators["number"]))
        earlier, self._channels = self._channels, {}
        by_peer: dict[tuple[int, int], list[_Channel]] = defaultdict(list)
        moved: dict[tuple[int, int], int] = defaultdict(int)
        rows = layout.tuples(links, "communicator", "route", "bytes", "wire_ns", "wire_since_ns")
        for number, route, size, wire_ns, since_ns in rows:
            link, key = (number, route), (number, route & 0xFFFFFF)
            size_before, _, _, busy_before_ns = before = earlier.get(link, _UNUSED)
            busy_ns = self._busy_ns(before, wire_ns, since_ns, now_ns) if since_ns else wire_ns
            channel = size, wire_ns, since_ns, busy_ns if busy_ns > busy_before_ns else busy_before_ns
            self._channels[link] = channel
            by_peer[key].append(channel)
            if size > size_before:
                moved[key] += size - size_before
        self._read_ns = now_ns
        return [_flow(*key, by_peer[key], now_ns) for key in heapq.nlargest(MOST_FLOWS, moved, key=moved.__getitem__)]

    def _busy_ns(self, before: _Channel, wire_ns: int, since_ns: int, now_ns: int) -> int:
        """With a send in flight."""
        _, wire_before_ns, since_before_ns, busy_before_ns = before
        elapsed_ns = now_ns - self._read_ns
        if since_ns == since_before_ns:
            # If the total has grown, the writer has added this send to it and is about to clear the beginning.
            return busy_before_ns + elapsed_ns if wire_ns == wire_before_ns else wire_ns
        # The rank's clock may be another time namespace's. By ours, this send began since the last read.
        in_flight_ns = now_ns - since_ns
        return wire_ns + (in_flight_ns if 0 <= in_flight_ns <= elapsed_ns + _READ_SLACK_NS else 0)


def _flow(communicator: int, peer: int, channels: list[_Channel], now_ns: int) -> wire.Flow:
    sizes, _, _, busy_ns = zip(*channels, strict=True)
    return wire.Flow(
        communicator=communicator,
        peer=peer,
        channels=len(channels),
        clock_ns=now_ns,
        bytes=sum(sizes) % 2**64,
        busy_ns=sum(busy_ns) % 2**64,
    )
