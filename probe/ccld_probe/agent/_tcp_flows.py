"""What ranks have sent on their busiest TCP connections, for as long as their operations move data."""

import contextlib
import heapq
import threading
import time
from collections import deque
from collections.abc import Collection, Mapping, Sequence

from ccld_proto.v1 import telemetry_pb2 as wire

from .collectors._connections import Connection
from .collectors._netlink import dump_connections, in_namespace_of, parse_connection, read_interfaces
from .collectors._tcp import payload_moved, pids_by_namespace, sockets_by_pid
from .ranks.link_flows import MAX_FLOWS
from .ranks.rank import Rank

_READ_EVERY_S = 1.0
# While the same ranks have none, as on InfiniBand, each rest is a second longer than the last.
_LONGEST_REST_S = 10.0
# Less than this says nothing of a link. Bytes count only when an operation ends, which on a slow link takes seconds.
_BUSY_BYTES, _BUSY_WITHIN_S = 100_000, 8.0


class TcpFlows:
    """The kernel is asked on a thread, which runs only while some rank is busy."""

    def __init__(self) -> None:
        self._carried: dict[Rank, deque[tuple[float, int]]] = {}
        self._pids: Collection[int] = ()
        self._flows: Mapping[int, list[wire.Flow]] = {}
        self._reader: threading.Thread | None = None
        self._stirred = threading.Event()
        self.works = True  # at the latest look, if there has been one

    def update(self, ranks: Sequence[Rank]) -> None:
        """Gives each rank its latest reading, and never waits for one."""
        self._carried = {rank: self._carried.get(rank, deque()) for rank in ranks if rank.pid and not rank.dead}
        earlier = self._pids
        self._pids = {rank.pid for rank, carried in self._carried.items() if _is_busy(rank, carried)}
        if self._pids != earlier:
            self._stirred.set()
        for rank in ranks:
            rank.tcp_flows = self._flows.get(rank.pid, ())
        if self._pids and not (self._reader and self._reader.is_alive()):
            self._reader = threading.Thread(target=self._follow, name="ccld-flows", daemon=True)
            self._reader.start()

    def close(self) -> None:
        self._pids = ()

    def _follow(self) -> None:
        namespaces: dict[str, _Namespace] = {}
        earlier: Collection[int] = ()
        rest_s = _READ_EVERY_S
        while pids := self._pids:
            found, flows = pids_by_namespace(pids), {}
            namespaces = {name: namespaces.get(name) or _Namespace() for name in found}
            for name, members in found.items():
                flows.update(namespaces[name].read(members))
            self._flows, self.works = flows, not any(namespace.denied for namespace in namespaces.values())
            idle = pids == earlier and not any(flows.values())
            earlier, rest_s = pids, min(rest_s + 1, _LONGEST_REST_S) if idle else _READ_EVERY_S
            self._stirred.wait(rest_s)
            self._stirred.clear()
        self._flows = {}


def _is_busy(rank: Rank, carried: deque[tuple[float, int]]) -> bool:
    total = sum(rank.communicators["bytes"].tolist())
    carried.append((rank.read_at, total))
    while len(carried) > 2 and rank.read_at - carried[0][0] > _BUSY_WITHIN_S:
        carried.popleft()
    return total - carried[0][1] >= _BUSY_BYTES


class _Namespace:
    def __init__(self) -> None:
        self._connections: dict[int, Connection] = {}
        self._interfaces: dict[str, str] = {}
        self._established: set[int] = set()
        self._inodes_by_pid: dict[int, set[int]] = {}
        self.denied = False

    def read(self, pids: Sequence[int]) -> dict[int, list[wire.Flow]]:
        for pid in pids:  # any will do, and any may have died
            try:
                flows, self.denied = in_namespace_of(pid, lambda: self._read_inside(pids)), False
                return flows
            except OSError as error:
                self.denied |= not isinstance(error, FileNotFoundError | ProcessLookupError)
        return {}

    def _of_ranks(self, messages: Mapping[int, bytes], pids: Sequence[int]) -> set[int]:
        """Looking through the ranks' descriptors costs more than the dump, so is done only for a new rank or link."""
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
                for inode in heapq.nlargest(MAX_FLOWS, inodes & moved.keys(), key=moved.__getitem__)
            ]
            for pid, inodes in self._inodes_by_pid.items()
        }

    def _flow(self, connection: Connection, now_ns: int) -> wire.Flow:
        assert connection.sent is not None
        return wire.Flow(
            address=connection.address,
            port=connection.port,
            peer_address=connection.peer_address,
            peer_port=connection.peer_port,
            interface=self._interfaces[connection.address],
            clock_ns=now_ns,
            bytes=connection.sent.acknowledged_bytes,
            busy_ns=connection.sent.busy_us * 1000,
            held_ns=connection.sent.held_us * 1000,
        )


def _is_link(connection: Connection) -> bool:
    """It leaves the host, and the kernel times it."""
    if connection.sent is None or connection.address == connection.peer_address:
        return False
    return not (connection.peer_address.startswith("127.") or connection.peer_address == "::1")


def _moved_bytes(connection: Connection | None) -> int:
    return connection.counters.moved_bytes if connection and connection.counters else 0
