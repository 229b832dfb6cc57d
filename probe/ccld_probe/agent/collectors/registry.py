"""The list of collectors that the agent always runs. The TCP socket collector runs on request: see inspection/."""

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
        collectors: list[Collector] = [
            self.nvml,
            self._infiniband,
            TcpFlows(),
            Cpu(),  # add a new collector here
        ]
        self._pollers = {collector.name: CollectorPoller(collector, self._closed) for collector in collectors}
        for poller in self._pollers.values():
            poller.start()

    def watch(self, live: Iterable[int], busy: Iterable[int]) -> None:
        """Give the collectors the pids of the live ranks. TCP flows are costly, so they cover only the busy ones."""
        live, busy = frozenset(live), frozenset(busy)
        for name, poller in self._pollers.items():
            poller.watch(busy if name == TcpFlows.name else live)

    @property
    def polls(self) -> int:
        """How many times the slowest collector or device has been polled."""
        return min(part.polls for poller in self._pollers.values() for part in (poller, *poller.readings.devices))

    def health(self) -> dict[str, bool]:
        """Return whether each collector works. NVML is left out on a host without NVIDIA's driver."""
        pollers = self._pollers.items()
        return {name: not poller.all_errors() for name, poller in pollers if name != Nvml.name or self.nvml.expected}

    def tables(self) -> dict[Table, Mapping[int, tuple[Any, ...]]]:
        """Return the latest rows by table and pid. A failed or blocked collector's rows are stale, so are left out."""
        working = (poller for poller in self._pollers.values() if not poller.error())
        return {table: rows for poller in working for table, rows in poller.readings.tables.items() if rows}

    def tcp_flows(self, pid: int) -> Sequence[wire.Flow]:
        return self._pollers[TcpFlows.name].readings.flows.get(pid, ())

    def hardware(self) -> wire.Hardware:
        hardware = wire.Hardware(gpus=self.nvml.gpus(), ports=self._infiniband.ports())
        for name in (Nvml.name, Infiniband.name):
            hardware.collectors.add(name=name, error="; ".join(self._pollers[name].all_errors()[:_MAX_ERRORS]))
        return hardware

    def close(self) -> None:
        """Stop polling. NVML is not shut down, since that could block, or free memory that a blocked call uses."""
        self._closed.set()
