"""Collects which of a rank's TCP connections are stuck, and whether any moves payload. It opens none of them."""

import contextlib
import itertools
import os
import time
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from ccld_proto.v1 import telemetry_pb2 as wire

from ..proc import open_files
from .collector import Readings, SocketReading
from .connections import Connection, read_proc
from .netlink import dump_connections, in_namespace_of, parse_connection, read_interfaces

# The third timeout in a row comes at least 1.4 s after the data was sent. Fewer can be ordinary loss, or a peer that
# limits its answers to window probes to two a second.
_STUCK_RETRIES = 3
_STUCK_SILENCE_MS = 1500
# Heartbeats, such as TCPStore's polls, are tens of bytes a segment however often they come. Payload fills segments, and
# moves more than this between two polls on any link that is worth waiting for.
_PAYLOAD_SEGMENT_BYTES = 256
_PAYLOAD_BYTES = 1024
# The counters of a process that has not been polled for this long are forgotten.
_REMEMBERED_S = 60.0
_MAX_ENDPOINTS = 4096
_MAX_STUCK = 64

# The local address and the peer's.
_Path = tuple[str, str]


class _Poll(NamedTuple):
    at: float
    connections: Mapping[int, Connection]
    moved_at: float


class TcpSockets:
    name, period_s = "sockets", 0.5

    def __init__(self) -> None:
        # By pid. Totals cannot tell an hour of heartbeats from a second of payload, so each poll is compared with
        # the previous one.
        self._latest: dict[int, _Poll] = {}

    def collect(self, pids: Collection[int]) -> Readings:
        now, readings = time.monotonic(), {}
        for inodes_by_pid in map(sockets_by_pid, pids_by_namespace(pids).values()):
            if (found := _read_namespace(inodes_by_pid)) is None:
                continue
            connections, interfaces = found
            moving: list[Connection] = []
            for pid, inodes in inodes_by_pid.items():
                moving += self._update(pid, {inode: connections[inode] for inode in inodes & connections.keys()}, now)
            silences_ms = _path_silences_ms(connections.values(), moving)
            for pid in inodes_by_pid:
                _, own, moved_at = self._latest[pid]
                readings[pid] = SocketReading(_describe(own.values(), silences_ms, interfaces), moved_at)
        self._latest = {pid: poll for pid, poll in self._latest.items() if now - poll.at <= _REMEMBERED_S}
        return Readings(sockets=readings)

    def _update(self, pid: int, connections: Mapping[int, Connection], now: float) -> list[Connection]:
        """Store a process's connections, and return those that have moved payload since the previous poll."""
        last = self._latest.get(pid) or _Poll(now, connections, 0.0)
        moving = [each for inode, each in connections.items() if payload_moved(last.connections.get(inode), each)]
        self._latest[pid] = _Poll(now, connections, now if moving else last.moved_at)
        return moving


def pids_by_namespace(pids: Collection[int]) -> dict[str, list[int]]:
    """Group processes by network namespace, leaving out those that cannot be read."""
    namespaces: dict[str, list[int]] = {}
    for pid in sorted(pids):
        with contextlib.suppress(OSError):
            namespaces.setdefault(os.readlink(f"/proc/{pid}/ns/net"), []).append(pid)
    return namespaces


def sockets_by_pid(pids: Iterable[int]) -> dict[int, set[int]]:
    """Return the socket inodes of each process, leaving out those that cannot be read."""
    found = {}
    for pid in pids:
        with contextlib.suppress(OSError):
            found[pid] = {int(target[8:-1]) for target in open_files(pid) if target.startswith("socket:[")}
    return found


def _read_namespace(inodes_by_pid: Mapping[int, set[int]]) -> tuple[dict[int, Connection], dict[str, str]] | None:
    inodes = set().union(*inodes_by_pid.values())

    def by_netlink() -> tuple[dict[int, Connection], dict[str, str]]:
        connections = {inode: parse_connection(message) for inode, message in dump_connections() if inode in inodes}
        if any(map(_is_retrying, connections.values())):
            with contextlib.suppress(OSError):
                return connections, read_interfaces()
        return connections, {}

    for pid in inodes_by_pid:  # any process leads to the namespace, but it may have died
        with contextlib.suppress(OSError):
            return in_namespace_of(pid, by_netlink)
        with contextlib.suppress(OSError, ValueError):
            return read_proc(pid, inodes), {}
    return None


def _describe(
    connections: Iterable[Connection], silences_ms: Mapping[_Path, int], interfaces: Mapping[str, str]
) -> wire.Sockets:
    ordered = sorted(connections, key=lambda connection: connection[:4])
    stuck = [connection for connection in ordered if _is_stuck(connection, silences_ms)][:_MAX_STUCK]
    ends = sorted({(connection.address, connection.port) for connection in ordered})[:_MAX_ENDPOINTS]
    sockets = wire.Sockets()
    for address, group in itertools.groupby(ends, key=lambda end: end[0]):
        sockets.local.add(address=address, ports=[port for _, port in group])
    for connection in stuck:
        sockets.stuck.add(
            **connection.endpoints(),
            queued_bytes=connection.queued_bytes,
            retries=max(connection.retransmissions, connection.probes),
            interface=interfaces.get(connection.address, ""),
        )
    return sockets


def _is_retrying(connection: Connection) -> bool:
    # If data cannot leave, as when the interface is down, the kernel sends probes and not retransmissions. It also
    # probes a full window, but even a frozen peer's kernel answers those, and each answer resets the count.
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
    # A receiver that is out of memory answers each retransmission but accepts none, and timeouts soon outgrow any fixed
    # limit. So the silence must have started before the latest retransmission.
    since_retransmission_ms = counters.timeout_ms - counters.timer_left_ms
    slack_ms = counters.timeout_ms // 4  # the kernel's timers fire up to an eighth late
    return connection.probes >= _STUCK_RETRIES or silence_ms > since_retransmission_ms + slack_ms


def _path_silences_ms(connections: Iterable[Connection], moving: Iterable[Connection]) -> dict[_Path, int]:
    """Return how long ago each pair of addresses last carried payload.

    A saturated link starves some connections for seconds, so payload on another one shows that the link works.
    Heartbeats do not show that, since a fabric may route them around a dead link.
    """
    silences_ms = {(each.address, each.peer_address): 0 for each in moving if each.counters is None}
    for each in connections:
        if each.counters is not None and _is_payload(each.counters.moved_bytes, each.counters.data_segments):
            path, since_ack_ms = (each.address, each.peer_address), each.counters.since_ack_ms
            silences_ms[path] = min(since_ack_ms, silences_ms.get(path, since_ack_ms))
    return silences_ms


def payload_moved(before: Connection | None, now: Connection) -> bool:
    """Return whether a connection carried real data, and not only heartbeats, between two polls."""
    if now.counters is None:
        # /proc has only the queues. A growing send queue proves nothing, since it grows on a dead link too.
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
