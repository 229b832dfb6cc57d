"""The list of the agent's collectors, except that of TCP sockets, which inspection/ runs on request."""

import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ccld_proto.tables import Table
from ccld_proto.v1 import telemetry_pb2 as wire

from .collector import Collector, CollectorPoller
from .cpu import Cpu
from .infiniband import Infiniband
from .nvml import Nvml
from .tcp_flows import TcpFlows

# Devices often all fail in the same way, so a few of their errors are enough.
_MAX_ERRORS = 4


class Collectors:
    """Runs every collector, and returns their latest readings without ever waiting for one."""

    def __init__(self) -> None:
        self.sysfs = Path(os.environ.get("CCLD_SYSFS") or "/sys")
        self._closed = threading.Event()
        self.nvml, self._infiniband = Nvml(self.sysfs, self._closed), Infiniband(self.sysfs, self._closed)
        of_ranks: list[Collector] = [TcpFlows(), Cpu()]  # add a new collector here
        self._of_ranks = [CollectorPoller(collector, self._closed) for collector in of_ranks]
        self._of_devices = [CollectorPoller(collector, self._closed) for collector in (self.nvml, self._infiniband)]
        self._pollers = {poller.name: poller for poller in self._of_devices + self._of_ranks}
        for poller in self._of_devices:
            poller.start()

    def watch(self, live: Iterable[int], busy: Iterable[int]) -> None:
        """Give the collectors the pids of the live ranks. TCP flows are costly, so they cover only the busy ones."""
        live, busy = frozenset(live), frozenset(busy)
        for poller in self._of_ranks:
            poller.watch(busy if poller.name == TcpFlows.name else live)

    @property
    def polls(self) -> int:
        """How many times the slowest GPU or port, or the list of them, has been polled."""
        return min(part.polls for poller in self._of_devices for part in (poller, *poller.readings.devices))

    def health(self) -> dict[str, bool]:
        """Return whether each collector works. NVML is left out on a host without NVIDIA's driver."""
        pollers = self._pollers.items()
        return {name: not poller.all_errors() for name, poller in pollers if name != Nvml.name or self.nvml.expected}

    def tables(self) -> dict[Table, Mapping[int, tuple[Any, ...]]]:
        """Return the latest rows by table and pid. A failed or blocked collector's rows are stale, so are left out."""
        working = (poller for poller in self._pollers.values() if not poller.error())
        return {table: rows for poller in working for table, rows in poller.readings.tables.items() if rows}

    def tcp_flows(self, pid: int) -> Sequence[wire.Flow]:
        poller = self._pollers[TcpFlows.name]
        return () if poller.error() else poller.readings.flows.get(pid, ())

    def hardware(self) -> wire.Hardware:
        hardware = wire.Hardware(gpus=self.nvml.gpus(), ports=self._infiniband.ports())
        for poller in self._of_devices:
            hardware.collectors.add(name=poller.name, error="; ".join(poller.all_errors()[:_MAX_ERRORS]))
        return hardware

    def close(self) -> None:
        """Stop polling. NVML is not shut down, since that could block, or free memory that a blocked call uses."""
        self._closed.set()
