"""Which of a process's TCP connections are stuck, and whether payload moves on any. No socket of the job is touched."""

import contextlib
import itertools
import os
import time
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from ccld_proto.v1 import telemetry_pb2 as wire

from ..proc import open_files
from ._connections import Connection, read_proc
from ._netlink import in_namespace_of, read_connections, read_interfaces

# The third timeout in a row comes 1.4 s after the data at the soonest. Fewer are ordinary loss, or a peer that limits
# its answers to window probes to two a second.
_STUCK_RETRIES = 3
_STUCK_SILENCE_MS = 1500
# Heartbeats and polls, such as TCPStore's, are some tens of bytes a segment however often they come. Payload fills
# segments, and moves more than this between two calls on any link that is worth waiting for.
_PAYLOAD_SEGMENT_BYTES = 256
_PAYLOAD_BYTES = 1024
# A process that is not asked about for this long starts afresh.
_REMEMBERED_S = 60.0
_MOST_ENDPOINTS = 4096
_MOST_STUCK = 64

# The local address and the peer's.
_Path = tuple[str, str]


class SocketReading(NamedTuple):
    sockets: wire.Sockets
    # Differs from the previous call's if payload has moved in between.
    traffic: int


class _Look(NamedTuple):
    at_s: float
    connections: Mapping[int, Connection]
    traffic: int


# By pid. Totals cannot tell an hour of heartbeats from a second of payload, so each look is compared with the last.
_last_looks: dict[int, _Look] = {}


def read_sockets(pids: Collection[int]) -> dict[int, SocketReading]:
    """Leaves out the processes that cannot be read. For one thread at a time."""
    now_s = time.monotonic()
    readings = {}
    for inodes_by_pid in map(sockets_by_pid, pids_by_namespace(pids).values()):
        if (found := _read_namespace(inodes_by_pid)) is None:
            continue
        connections, interfaces = found
        moving: list[Connection] = []
        for pid, inodes in inodes_by_pid.items():
            moving += _look_again(pid, {inode: connections[inode] for inode in inodes & connections.keys()}, now_s)
        silences_ms = _path_silences_ms(connections.values(), moving)
        for pid in inodes_by_pid:
            look = _last_looks[pid]
            readings[pid] = SocketReading(_describe(look.connections.values(), silences_ms, interfaces), look.traffic)
    for pid in [pid for pid, look in _last_looks.items() if now_s - look.at_s > _REMEMBERED_S]:
        del _last_looks[pid]
    return readings


def pids_by_namespace(pids: Collection[int]) -> dict[str, list[int]]:
    """The processes that can be read, by network namespace."""
    namespaces: dict[str, list[int]] = {}
    for pid in sorted(pids):
        with contextlib.suppress(OSError):
            namespaces.setdefault(os.readlink(f"/proc/{pid}/ns/net"), []).append(pid)
    return namespaces


def sockets_by_pid(pids: Iterable[int]) -> dict[int, set[int]]:
    """The inodes of the sockets of each process that can be read."""
    found = {}
    for pid in pids:
        with contextlib.suppress(OSError):
            found[pid] = _socket_inodes(pid)
    return found


def _socket_inodes(pid: int) -> set[int]:
    return {int(target[8:-1]) for target in open_files(pid) if target.startswith("socket:[")}


def _read_namespace(inodes_by_pid: Mapping[int, set[int]]) -> tuple[dict[int, Connection], dict[str, str]] | None:
    inodes = set().union(*inodes_by_pid.values())

    def by_netlink() -> tuple[dict[int, Connection], dict[str, str]]:
        connections = read_connections(inodes)
        if any(map(_is_retrying, connections.values())):
            with contextlib.suppress(OSError):
                return connections, read_interfaces()
        return connections, {}

    for pid in inodes_by_pid:  # any will do, and any may have died
        with contextlib.suppress(OSError):
            return in_namespace_of(pid, by_netlink)
        with contextlib.suppress(OSError, ValueError):
            return read_proc(pid, inodes), {}
    return None


def _describe(
    connections: Iterable[Connection], silences_ms: Mapping[_Path, int], interfaces: Mapping[str, str]
) -> wire.Sockets:
    ordered = sorted(connections, key=lambda connection: connection[:4])
    stuck = [connection for connection in ordered if _is_stuck(connection, silences_ms)][:_MOST_STUCK]
    ends = sorted({(connection.address, connection.port) for connection in ordered})[:_MOST_ENDPOINTS]
    sockets = wire.Sockets()
    for address, group in itertools.groupby(ends, key=lambda end: end[0]):
        sockets.local.add(address=address, ports=[port for _, port in group])
    for connection in stuck:
        sockets.stuck.add(
            address=connection.address,
            port=connection.port,
            peer_address=connection.peer_address,
            peer_port=connection.peer_port,
            queued_bytes=connection.queued_bytes,
            retries=max(connection.retransmissions, connection.probes),
            interface=interfaces.get(connection.address, ""),
        )
    return sockets


def _is_retrying(connection: Connection) -> bool:
    # Data that cannot even leave, as with the interface down, is probed for and not retransmitted. So is a closed
    # window, but the peer's kernel answers those probes even if the peer is frozen, and each answer clears the count.
    return connection.queued_bytes > 0 and max(connection.retransmissions, connection.probes) >= _STUCK_RETRIES


def _is_stuck(connection: Connection, silences_ms: Mapping[_Path, int]) -> bool:
    if not _is_retrying(connection):
        return False
    path = connection.address, connection.peer_address
    if (counters := connection.counters) is None:
        return path not in silences_ms
    silence_ms = min(counters.since_ack_ms, silences_ms.get(path, counters.since_ack_ms))
    if silence_ms < _STUCK_SILENCE_MS:
        return False
    # A receiver that is out of memory answers each retransmission and takes none, and timeouts soon grow longer than
    # any fixed silence. So the silence must reach back beyond the latest retransmission.
    since_retransmission_ms = counters.timeout_ms - counters.timer_left_ms
    slack_ms = counters.timeout_ms // 4  # the kernel's timers fire up to an eighth late
    return connection.probes >= _STUCK_RETRIES or silence_ms > since_retransmission_ms + slack_ms


def _path_silences_ms(connections: Iterable[Connection], moving: Iterable[Connection]) -> dict[_Path, int]:
    """How long ago each path last carried payload. On a full link, some connections starve others for seconds.

    Heartbeats do not vouch for a path, since a fabric may route them around the link that is dead.
    """
    silences_ms = {(each.address, each.peer_address): 0 for each in moving if each.counters is None}
    for each in connections:
        if each.counters is not None and _is_payload(each.counters.moved_bytes, each.counters.data_segments):
            path, since_ack_ms = (each.address, each.peer_address), each.counters.since_ack_ms
            silences_ms[path] = min(since_ack_ms, silences_ms.get(path, since_ack_ms))
    return silences_ms


def _look_again(pid: int, connections: Mapping[int, Connection], now_s: float) -> list[Connection]:
    """Returns those that have moved payload since the last look."""
    last = _last_looks.get(pid) or _Look(now_s, connections, 0)
    moving = [now for inode, now in connections.items() if payload_moved(last.connections.get(inode), now)]
    _last_looks[pid] = _Look(now_s, connections, last.traffic + bool(moving))
    return moving


def payload_moved(before: Connection | None, now: Connection) -> bool:
    if now.counters is None:
        # Only the queues show. A send queue that grows proves nothing, since a dead link lets it grow too.
        return before is not None and (
            before.queued_bytes - now.queued_bytes >= _PAYLOAD_BYTES
            or abs(before.unread_bytes - now.unread_bytes) >= _PAYLOAD_BYTES
        )
    moved_bytes, segments = now.counters.moved_bytes, now.counters.data_segments
    if before is not None:
        if before.counters is None:
            return False
        moved_bytes -= before.counters.moved_bytes
        segments -= before.counters.data_segments
    return _is_payload(moved_bytes, segments)


def _is_payload(moved_bytes: int, segments: int) -> bool:
    return moved_bytes >= max(_PAYLOAD_BYTES, segments * _PAYLOAD_SEGMENT_BYTES)
