"""Reads how many bytes TCP connections have carried each way: open ones, and those that have just closed."""

import errno
import socket
import struct
from collections.abc import Container
from pathlib import Path
from typing import NamedTuple

from . import netlink
from .connections import ESTABLISHED, MAX_SOCKETS

# The peer may have sent all and closed, while the rank still reads; or the rank, while the kernel still sends.
_FIN_WAIT1, _CLOSE_WAIT = 4, 8
_STATES = 1 << ESTABLISHED | 1 << _FIN_WAIT1 | 1 << _CLOSE_WAIT
# SKNLGRP_INET_TCP_DESTROY and SKNLGRP_INET6_TCP_DESTROY, as a mask. Any user may listen to them.
_CLOSED_GROUPS = 0b101
_MAX_CLOSED = 4096
_MESSAGE_HEADER = 16
# tcp_info: bytes_acked, bytes_received, data_segs_out
_COUNTS = struct.Struct("=120xQQ20xI")


class Ends(NamedTuple):
    address: bytes
    port: int
    peer_address: bytes
    peer_port: int


class Carried(NamedTuple):
    received: int = 0  # and read by the process
    sent: int = 0  # and acknowledged by the peer
    messages_sent: int = 0  # segments with data
    unsent: int = 0


def open_connections(inodes: Container[int]) -> dict[Ends, Carried]:
    """Return the connections among these sockets, in the network namespace of the calling thread."""
    return dict(_parse(message) for inode, message in netlink.dump_connections(_STATES) if inode in inodes)


class ClosedConnections:
    """Hears the last counts of every connection that closes in the network namespace of the thread that made this."""

    def __init__(self) -> None:
        self._kernel = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, netlink.SOCK_DIAG)
        try:
            self._kernel.bind((0, _CLOSED_GROUPS))
        except OSError:
            self._kernel.close()
            raise

    def read(self) -> list[tuple[Ends, Carried]]:
        """Return those that have closed since the last call. The kernel drops some if there were very many."""
        found = []
        for _ in range(_MAX_CLOSED):
            try:
                found.append(_parse(self._kernel.recv(4096, socket.MSG_DONTWAIT)[_MESSAGE_HEADER:]))
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    break
        return found

    def close(self) -> None:
        self._kernel.close()


def interface_totals(pid: int) -> Carried:
    """Return the bytes on all interfaces but the loopback, in a process's network namespace. Anybody may read them.

    Return zeros for the caller's own namespace, where they may be those of every job on the host.
    """
    if Path(f"/proc/{pid}/net/dev").samefile("/proc/self/net/dev"):
        return Carried()
    # eth0: 5218 41 0 0 0 0 0 0 3122 29 0 0 0 0 0 0
    lines = Path(f"/proc/{pid}/net/dev").read_text(errors="replace").splitlines()[2:MAX_SOCKETS]
    rows = [counts.split() for name, _, counts in (line.rpartition(":") for line in lines) if name.strip() != "lo"]
    return Carried(sum(int(row[0]) for row in rows), sum(int(row[8]) for row in rows))


def _parse(message: bytes) -> tuple[Ends, Carried]:
    message = message.ljust(netlink.DIAG_QUEUES.size, b"\0")
    port, peer_port, address, peer_address = netlink.DIAG_ENDS.unpack_from(message)
    _, unread, unsent, _ = netlink.DIAG_QUEUES.unpack_from(message)
    sent, received, segments = _COUNTS.unpack_from(netlink.tcp_info(message).ljust(_COUNTS.size, b"\0"))
    return Ends(address, port, peer_address, peer_port), Carried(received - unread, sent, segments, unsent)
