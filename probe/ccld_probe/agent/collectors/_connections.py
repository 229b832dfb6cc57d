"""A TCP connection as the kernel shows it, and the table of them in /proc."""

import contextlib
import functools
import ipaddress
import itertools
import struct
from collections.abc import Container
from typing import NamedTuple

ESTABLISHED = 1
# Of a namespace's sockets, whoever owns them.
MOST_SOCKETS = 200_000


class Counters(NamedTuple):
    """What sock_diag tells and /proc does not."""

    # Acknowledged or received, so without retransmissions.
    moved_bytes: int
    data_segments: int
    since_ack_ms: int
    timeout_ms: int
    timer_left_ms: int


class Sent(NamedTuple):
    """What sock_diag tells from Linux 4.10."""

    acknowledged_bytes: int
    # With data in flight, and the part of that in which the receiver had no room.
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
    # Timeouts in a row of the oldest data, and probes in a row with no answer.
    retransmissions: int
    probes: int
    counters: Counters | None = None
    sent: Sent | None = None


@functools.lru_cache(4096)
def spell(packed: bytes) -> str:
    """One end of a connection may have an IPv6 socket and the other an IPv4 one."""
    address = ipaddress.ip_address(packed)
    return str(getattr(address, "ipv4_mapped", None) or address)


def read_proc(pid: int, inodes: Container[int]) -> dict[int, Connection]:
    """The established connections among `inodes`, in the network namespace of `pid`."""
    connections = _read_table(f"/proc/{pid}/net/tcp", inodes)
    with contextlib.suppress(FileNotFoundError):  # a kernel without IPv6
        connections |= _read_table(f"/proc/{pid}/net/tcp6", inodes)
    return connections


def _read_table(path: str, inodes: Container[int]) -> dict[int, Connection]:
    connections = {}
    with open(path, encoding="ascii") as table:
        for line in itertools.islice(table, 1, MOST_SOCKETS):
            # 0: 0100000A:9C40 0200000A:1F90 01 00000400:00000000 01:0000004E 00000003 1000 0 4711 ...
            _, local, peer, state, queues, _, retransmissions, _, probes, inode, *_ = line.split()
            if int(state, 16) == ESTABLISHED and int(inode) in inodes:
                queued, unread = (int(queue, 16) for queue in queues.split(":"))
                connections[int(inode)] = Connection(
                    *_end(local), *_end(peer), queued, unread, int(retransmissions, 16), int(probes)
                )
    return connections


def _end(text: str) -> tuple[str, int]:
    """The address is printed as 32-bit words in the host's byte order."""
    address, port = text.split(":")
    words = (struct.pack("=I", int(address[at : at + 8], 16)) for at in range(0, len(address), 8))
    return spell(b"".join(words)), int(port, 16)
