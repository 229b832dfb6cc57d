"""The interface that every collector implements, and the poller that runs one."""

import threading
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from ccld_proto.tables import Table
from ccld_proto.v1 import telemetry_pb2 as wire

from .poller import Poller


class SocketReading(NamedTuple):
    sockets: wire.Sockets
    moved_at: float  # the latest poll that saw payload move, or 0


class Readings(NamedTuple):
    """The result of one poll. A new collector needs only `tables`, which reach the analyzer with no further code."""

    tables: Mapping[Table, Mapping[int, tuple[Any, ...]]] = {}  # by pid, the values in the order of the columns
    error: str = ""  # why the readings are incomplete
    devices: Sequence[Poller] = ()  # GPUs or ports, each on its own thread so that it can hang alone
    # By pid. These contain addresses, so they travel as messages and not as tables.
    flows: Mapping[int, Sequence[wire.Flow]] = {}
    sockets: Mapping[int, SocketReading] = {}


class Collector(Protocol):
    """One source of evidence outside the rings. It runs on a thread of its own, so it may block or raise."""

    name: str  # its label in ccld_agent_collector_up
    period_s: float  # the wait between polls; the collector may change it

    def collect(self, pids: Collection[int]) -> Readings:
        """Poll the source once. `pids` are the ranks to report on. A collector of devices gets none."""


class CollectorPoller(Poller):
    """Runs one collector and keeps its latest readings. Call `start` once for devices, or `watch` often for ranks."""

    def __init__(self, collector: Collector, closed: threading.Event) -> None:
        super().__init__(collector.name, self._collect, closed)
        self._collector = collector
        self._pids: frozenset[int] | None = None  # None for a collector of devices
        self.readings = Readings()
        self.read_at = 0.0  # when the latest successful poll began, since a slow one proves nothing about later times

    def watch(self, pids: frozenset[int]) -> None:
        """Set the ranks to report on. The thread runs only while there are some, and polls at once if they change."""
        changed, self._pids = pids != (self._pids or frozenset()), pids
        if pids or changed:
            try:
                self.start(poll_now=changed)
            except RuntimeError as error:  # a limit on threads is reached; the next call tries again
                self._failure = str(error)

    def all_errors(self) -> list[str]:
        """Return the current errors of the collector and of its devices."""
        errors = self.error(), self.readings.error, *(device.error() for device in self.readings.devices)
        return list(filter(None, errors))

    def _collect(self) -> float | None:
        pids, began_at = self._pids, time.monotonic()
        self.readings = self.call(self._collector.collect, pids or ())
        self.read_at = began_at
        return self._collector.period_s if pids or pids is None else None
