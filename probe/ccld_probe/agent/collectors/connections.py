"""The state of a TCP connection, and a reader of /proc/PID/net/tcp for when netlink is not permitted."""

import contextlib
import functools
import ipaddress
import itertools
import struct
from collections.abc import Container
from typing import Any, NamedTuple

ESTABLISHED = 1
# In one network namespace, whoever owns them.
MAX_SOCKETS = 200_000


class Counters(NamedTuple):
    """The counters of a connection that netlink's sock_diag reports, and /proc does not."""

    # Acknowledged or received, so without retransmissions.
    moved_bytes: int
    data_segments: int
    since_ack_ms: int
    timeout_ms: int
    timer_left_ms: int


class Sent(NamedTuple):
    """The sending counters of a connection, which sock_diag reports since Linux 4.10."""

    acknowledged_bytes: int
    # Time with data in flight, and the part of that in which the receiver's window was full.
    busy_us: int
    held_us: int


class Connection(NamedTuple):
    address: str
    port: int
    peer_address: str
    peer_port: int
    # Written and not yet acknowledged; received and not yet read.
    queued_bytes: int
    unread_bytes: int
    # Consecutive timeouts of the oldest data, and consecutive unanswered window probes.
    retransmissions: int
    probes: int
    counters: Counters | None = None
    sent: Sent | None = None

    def endpoints(self) -> dict[str, Any]:
        return dict(zip(self._fields[:4], self, strict=False))


@functools.lru_cache(4096)
def format_address(packed: bytes) -> str:
    """Format an address. An IPv4-mapped one becomes IPv4, so that both ends of a connection agree."""
    address = ipaddress.ip_address(packed)
    return str(getattr(address, "ipv4_mapped", None) or address)


def read_proc(pid: int, inodes: Container[int]) -> dict[int, Connection]:
    """Return the established connections among the sockets `inodes`, in the network namespace of `pid`."""
    connections = _read_table(f"/proc/{pid}/net/tcp", inodes)
    with contextlib.suppress(FileNotFoundError):  # a kernel without IPv6
        connections |= _read_table(f"/proc/{pid}/net/tcp6", inodes)
    return connections


def _read_table(path: str, inodes: Container[int]) -> dict[int, Connection]:
    connections = {}
    with open(path, encoding="ascii") as table:
        for line in itertools.islice(table, 1, MAX_SOCKETS):
            # 0: 0100000A:9C40 0200000A:1F90 01 00000400:00000000 01:0000004E 00000003 1000 0 4711 ...
            _, local, peer, state, queues, _, retransmissions, _, probes, inode, *_ = line.split()
            if int(state, 16) == ESTABLISHED and int(inode) in inodes:
                queued, unread = (int(queue, 16) for queue in queues.split(":"))
                connections[int(inode)] = Connection(
                    *_parse_endpoint(local),
                    *_parse_endpoint(peer),
                    queued,
                    unread,
                    int(retransmissions, 16),
                    int(probes),
                )
    return connections


def _parse_endpoint(text: str) -> tuple[str, int]:
    """Parse an address and port from /proc, which prints the address as 32-bit words in the host's byte order."""
    address, port = text.split(":")
    words = (struct.pack("=I", int(address[at : at + 8], 16)) for at in range(0, len(address), 8))
    return format_address(b"".join(words)), int(port, 16)
