"""Detects a download or an upload on the sockets of a rank and its children.

A transfer moves many bytes one way. Polls, heartbeats and the store exchange small messages, and loggers only send.
"""

import contextlib
import functools
import time
from collections.abc import Collection
from typing import NamedTuple

from .. import proc
from ..collectors.netlink import in_namespace_of
from ..collectors.tcp_sockets import sockets_by_pid
from ..collectors.traffic import Carried, ClosedConnections, Ends, interface_totals, open_connections

# Slower than any download that would end in a day's work, and faster than a stream of heartbeats.
_SLOWEST_BYTES_PER_S = 2 << 10
# More than a logger sends. A slower upload counts if the network holds it back, or a thread does little but send.
_BULK_BYTES_PER_S, _BACKLOG_BYTES = 128 << 10, 32 << 10
_ONE_WAY_RATIO = 8
# More than a container's interfaces carry between two checks for others than the rank.
_NAMESPACE_BYTES = 64 << 10
# The answer to a poll is smaller than this.
_BYTES_PER_REQUEST = 4 << 10
# Connections that close unseen count for this long after one of the rank's own moved data to or from that server.
_SERVER_REMEMBERED_S = 10.0
_LOOK_S, _LOOK_EVERY_S = 0.4, 0.003


class Channels(NamedTuple):
    """What tells the job's own connections from others."""

    store_port: int = 0
    collectives_running: bool = False  # if none is, their connections carry nothing


class Transfer(NamedTuple):
    downloads: bool  # or else uploads
    bytes_per_s: float


class Transfers:
    def __init__(self, pid: int, channels: Channels) -> None:
        self._pid, self._channels = pid, channels
        self._at = 0.0
        self._open: dict[Ends, Carried] | None = None  # None if the previous check read none
        self._totals: Carried | None = None
        self._inodes: set[int] = set()
        self._carrying = False  # a connection lasted from one check to the next, and has brought data
        self._glimpsed: set[Ends] = set()  # seen open since the previous check
        self._servers: dict[tuple[bytes, int], float] = {}
        self._closed: ClosedConnections | None = None

    def check(self, pids: Collection[int], *, sends: bool) -> Transfer | None:
        """Return the transfer that these processes have made since the previous check, if any.

        `sends` says that one of their threads does little but send.
        """
        now = time.monotonic()
        seconds, self._at = max(now - self._at, 1.0), now
        try:
            moved = self._read_connections(pids, now)
        except OSError:
            self._open, moved = None, self._read_interfaces()
        received = sum(one.received for one in moved if _is_download(one)) / seconds
        uploads = [one for one in moved if one.sent >= _ONE_WAY_RATIO * one.received and one.sent > 0]
        sent = sum(one.sent for one in uploads) / seconds
        pressing = sends or any(one.unsent >= _BACKLOG_BYTES for one in uploads)
        if sent >= max(_SLOWEST_BYTES_PER_S if pressing else _BULK_BYTES_PER_S, received):
            return Transfer(False, sent)
        return Transfer(True, received) if received >= _SLOWEST_BYTES_PER_S else None

    def look_for_server(self) -> None:
        """Watch for a moment for a new connection. Requests that each open their own may all fall between checks."""
        deadline, known = time.monotonic() + _LOOK_S, self._inodes
        with contextlib.suppress(OSError):
            while self._closed and not self._carrying and time.monotonic() < deadline:
                inodes = sockets_by_pid([self._pid]).get(self._pid, set())
                if (new := inodes - known) and (found := self._connections(new)):
                    self._glimpsed.update(found)
                    return
                known = known | new if len(new) > 1 else known  # a single one may still be connecting
                time.sleep(_LOOK_EVERY_S)

    def close(self) -> None:
        if self._closed:
            self._closed.close()

    def _read_connections(self, pids: Collection[int], now: float) -> list[Carried]:
        self._inodes = set().union(*sockets_by_pid(pids).values())
        before, current = self._open, self._connections(self._inodes)
        self._open, self._closed = current, self._closed or self._listen()
        closed = self._closed.read() if self._closed else []
        if before is None:
            return []
        self._servers = {server: at for server, at in self._servers.items() if now - at <= _SERVER_REMEMBERED_S}
        seen, self._glimpsed = self._glimpsed.union(before), set()
        # Another process may download from the server that this rank only polls.
        moving = (ends for ends, last in closed if ends in seen and (_is_download(last) or _is_upload(last)))
        self._servers |= {(ends.peer_address, ends.peer_port): now for ends in moving}
        self._carrying = any(
            one.received - before.get(ends, one).received >= _BYTES_PER_REQUEST for ends, one in current.items()
        )
        own = [(ends, last) for ends, last in closed if ends in seen or ends[2:] in self._servers]
        return [_since(before.get(ends, Carried()), carried) for ends, carried in (*current.items(), *own)]

    def _read_interfaces(self) -> list[Carried]:
        """Count all traffic of a network namespace whose connections the agent may not read."""
        before, self._totals = self._totals, None
        with contextlib.suppress(OSError, ValueError, IndexError):
            self._totals = None if self._channels.collectives_running else interface_totals(self._pid)
        moved = _since(before, self._totals) if before and self._totals else Carried()
        return [moved] if max(moved) >= _NAMESPACE_BYTES else []

    def _connections(self, inodes: set[int]) -> dict[Ends, Carried]:
        found = in_namespace_of(self._pid, lambda: open_connections(inodes) if inodes else {})
        return {ends: carried for ends, carried in found.items() if not self._is_the_jobs(ends)}

    def _is_the_jobs(self, ends: Ends) -> bool:
        # gloo and NCCL listen on ports that the kernel picks, which servers of data seldom do.
        collective = self._channels.collectives_running and ends.peer_port >= _first_picked_port()
        return collective or self._channels.store_port in (ends.port, ends.peer_port)

    def _listen(self) -> ClosedConnections | None:
        with contextlib.suppress(OSError):
            return in_namespace_of(self._pid, ClosedConnections)
        return None


def _since(before: Carried, now: Carried) -> Carried:
    return Carried._make(max(new - old, 0) for old, new in zip(before._replace(unsent=0), now, strict=True))


def _is_download(moved: Carried) -> bool:
    return moved.received >= max(_ONE_WAY_RATIO * moved.sent, _BYTES_PER_REQUEST * moved.messages_sent)


def _is_upload(moved: Carried) -> bool:
    return moved.sent >= max(_ONE_WAY_RATIO * moved.received, _BACKLOG_BYTES)


@functools.cache
def _first_picked_port() -> int:
    return int(proc.read_line("/proc/sys/net/ipv4/ip_local_port_range").split()[0])
