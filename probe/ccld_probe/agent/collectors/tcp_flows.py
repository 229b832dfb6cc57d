"""Collects the bytes and busy time of the busiest TCP connections between hosts, which give each link's rate."""

import contextlib
import heapq
import time
from collections.abc import Collection, Mapping, Sequence

from ccld_proto.v1 import telemetry_pb2 as wire

from .collector import Readings
from .connections import Connection
from .netlink import dump_connections, in_namespace_of, parse_connection, read_interfaces
from .tcp_sockets import payload_moved, pids_by_namespace, sockets_by_pid

# While the same ranks have no flows, as on InfiniBand, each wait is a second longer than the last.
_MIN_PERIOD_S, _MAX_PERIOD_S = 1.0, 10.0
_MAX_FLOWS_PER_RANK = 16


class TcpFlows:
    name, period_s = "tcp", _MIN_PERIOD_S

    def __init__(self) -> None:
        self._namespaces: dict[str, _Namespace] = {}
        self._pids: Collection[int] = ()

    def collect(self, pids: Collection[int]) -> Readings:
        found, flows = pids_by_namespace(pids), {}
        self._namespaces = {name: self._namespaces.get(name) or _Namespace() for name in found}
        for name, members in found.items():
            flows.update(self._namespaces[name].read(members))
        idle = pids == self._pids and not any(flows.values())
        self._pids, self.period_s = pids, min(self.period_s + 1, _MAX_PERIOD_S) if idle else _MIN_PERIOD_S
        denied = any(namespace.denied for namespace in self._namespaces.values())
        return Readings(flows=flows, error="cannot read a rank's TCP connections" if denied else "")


class _Namespace:
    """The TCP connections of the ranks in one network namespace, as of the previous poll."""

    def __init__(self) -> None:
        self._connections: dict[int, Connection] = {}
        self._interfaces: dict[str, str] = {}
        self._established: set[int] = set()
        self._inodes_by_pid: dict[int, set[int]] = {}
        self.denied = False

    def read(self, pids: Sequence[int]) -> dict[int, list[wire.Flow]]:
        for pid in pids:  # any process leads to the namespace, but it may have died
            try:
                flows, self.denied = in_namespace_of(pid, lambda: self._read_inside(pids)), False
                return flows
            except OSError as error:
                self.denied |= not isinstance(error, FileNotFoundError | ProcessLookupError)
        return {}

    def _of_ranks(self, messages: Mapping[int, bytes], pids: Sequence[int]) -> set[int]:
        """Return the inodes of the ranks' connections. List their open files, which is slow, only after a change."""
        new = (parse_connection(messages[inode]) for inode in messages.keys() - self._established)
        if self._inodes_by_pid.keys() != set(pids) or any(map(_is_link, new)):
            self._inodes_by_pid = sockets_by_pid(pids)
        self._established = set(messages)
        return self._established & set().union(*self._inodes_by_pid.values())

    def _read_inside(self, pids: Sequence[int]) -> dict[int, list[wire.Flow]]:
        messages, now_ns, earlier = dict(dump_connections()), time.monotonic_ns(), self._connections
        inodes = self._of_ranks(messages, pids)
        found = {inode: parse_connection(messages[inode], earlier.get(inode)) for inode in inodes}
        self._connections = found
        moved = {
            inode: _moved_bytes(now) - _moved_bytes(before)
            for inode, now in found.items()
            if now is not (before := earlier.get(inode)) and _is_link(now) and payload_moved(before, now)
        }
        if unnamed := {found[inode].address for inode in moved} - self._interfaces.keys():
            self._interfaces |= dict.fromkeys(unnamed, "")
            with contextlib.suppress(OSError):
                self._interfaces |= read_interfaces()
        return {
            pid: [
                self._flow(found[inode], now_ns)
                for inode in heapq.nlargest(_MAX_FLOWS_PER_RANK, inodes & moved.keys(), key=moved.__getitem__)
            ]
            for pid, inodes in self._inodes_by_pid.items()
        }

    def _flow(self, connection: Connection, now_ns: int) -> wire.Flow:
        assert connection.sent is not None
        return wire.Flow(
            **connection.endpoints(),
            interface=self._interfaces[connection.address],
            clock_ns=now_ns,
            bytes=connection.sent.acknowledged_bytes,
            busy_ns=connection.sent.busy_us * 1000,
            held_ns=connection.sent.held_us * 1000,
        )


def _is_link(connection: Connection) -> bool:
    """Return whether a connection leads to another host, and the kernel reports its busy time."""
    if connection.sent is None or connection.address == connection.peer_address:
        return False
    return not (connection.peer_address.startswith("127.") or connection.peer_address == "::1")


def _moved_bytes(connection: Connection | None) -> int:
    return connection.counters.moved_bytes if connection and connection.counters else 0
