"""Finds the host on which a rank's store is, because the ranks of one job may each spell it in another way.

It asks only the kernel and /etc/hosts. A lookup in DNS could block, and would send out a name that a user chose.
"""

import contextlib
import functools
import ipaddress
import itertools
import os
import re
import socket
import time
from collections.abc import Sequence
from pathlib import Path

from ccld_proto.v1.telemetry_pb2 import Rendezvous

from ..collectors.connections import read_proc
from ..collectors.tcp_sockets import sockets_by_pid
from .identity import as_address, home_of, is_loopback

_HOSTS = Path("/etc/hosts")
# A host with more addresses than this has them for its services, as under Kubernetes, and a store uses none of those.
_MAX_ADDRESSES = 64
_MAX_ROUTE_BYTES = 1 << 20
_CACHED_S = 5.0
# Reading the table of TCP connections can take many milliseconds. The wait between two reads doubles up to this.
_FIRST_RETRY_S, _LONGEST_RETRY_S = 0.25, 4.0


class Locator:
    """Follows one process until its connection to the store shows which host it means."""

    def __init__(self) -> None:
        self.found = Rendezvous()  # a new object after each change
        self._spelled: Rendezvous | None = None
        self._retry_at, self._retry_s = 0.0, _FIRST_RETRY_S

    def update(
        self,
        spelled: Rendezvous,
        pids: Sequence[int],
        network: int,
        now: float,
        *,
        last: bool = False,
        hurried: bool = False,
    ) -> None:
        """Add to what a process's own words say. `pids` are its own and its launcher's, if they may be inspected.

        With `last`, the process has joined, so it will make no other connection. With `hurried`, the processes are
        left for a later call to inspect.
        """
        if spelled != self._spelled:
            self._spelled, self._retry_at, self._retry_s = spelled, now, _FIRST_RETRY_S
        if now < self._retry_at and not (last and self._retry_at < float("inf")):
            return
        self.found, settled = _locate(spelled, () if hurried else pids, network)
        if hurried:
            return
        self._retry_at = float("inf") if settled or last else now + self._retry_s
        self._retry_s = min(2 * self._retry_s, _LONGEST_RETRY_S)


def _locate(spelled: Rendezvous, pids: Sequence[int], network: int) -> tuple[Rendezvous, bool]:
    """Return the rendezvous with all that is known of its host, and whether that is final."""
    if not spelled.port or not spelled.names:
        return spelled, True
    host, period = spelled.names[0], int(time.monotonic() / _CACHED_S)
    on_host = network == os.stat("/proc/self/ns/net").st_ino
    here = _addresses("self" if on_host else pids[0], period) if on_host or pids else []
    hostname = socket.gethostname().lower()
    certain = [host] if as_address(host) or is_loopback(host) else _connected_to(pids, spelled.port)
    addresses = certain or [one for one in _listed(period).get(host, ()) if on_host or not is_loopback(one)]
    is_own_name = on_host and not addresses and (host == hostname or host.partition(".")[0] == hostname)
    found = Rendezvous()
    found.CopyFrom(spelled)
    if is_own_name or any(is_loopback(one) or one in here for one in addresses):
        # Ranks on other hosts reach a container's port through the addresses of its host.
        found.home, addresses = home_of(network), [hostname, *here, *_addresses("self", period)]
    found.names[:] = dict.fromkeys(name for name in (host, *addresses) if not is_loopback(name))
    return found, bool(certain or found.home)


def _connected_to(pids: Sequence[int], port: int) -> list[str]:
    """Return the address to which these processes are connected on a port, if it is only one."""
    with contextlib.suppress(OSError, ValueError):
        if inodes := set().union(*sockets_by_pid(pids).values()):
            peers = {one.peer_address for one in read_proc(pids[0], inodes).values() if one.peer_port == port}
            return list(peers) if len(peers) == 1 else []
    return []


@functools.lru_cache(64)  # a new `_period` renews the answer
def _addresses(pid: int | str, _period: int) -> list[str]:
    """Return the addresses in a process's network namespace."""
    found = []
    with contextlib.suppress(OSError), open(f"/proc/{pid}/net/fib_trie", encoding="ascii") as routes:
        #   |-- 10.0.0.7
        #      /32 host LOCAL
        found += re.findall(r"\|-- ([\d.]+)\n +/32 host LOCAL", routes.read(_MAX_ROUTE_BYTES))
    with contextlib.suppress(OSError), open(f"/proc/{pid}/net/if_inet6", errors="replace") as table:
        # fd000000000000000000000000000002 04 40 00 82     eth0
        addresses = (ipaddress.IPv6Address(int(line[:32], 16)) for line in itertools.islice(table, 1024))
        found += (str(address) for address in addresses if not address.is_link_local)
    return list(dict.fromkeys(found))[:_MAX_ADDRESSES]


@functools.lru_cache(1)
def _listed(_period: int) -> dict[str, list[str]]:
    """Return the addresses that /etc/hosts gives for each name."""
    listed: dict[str, list[str]] = {}
    with contextlib.suppress(OSError):
        for line in _HOSTS.read_text(errors="replace").lower().splitlines():
            address, *names = line.partition("#")[0].split() or [""]
            for name in names:
                listed.setdefault(name, []).append(as_address(address) or address)
    return listed
