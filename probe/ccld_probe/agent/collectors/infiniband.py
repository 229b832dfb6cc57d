"""Collects the state and error counters of InfiniBand and RoCE ports from sysfs."""

import contextlib
import os
import threading
import time
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from ccld_proto.v1 import telemetry_pb2 as wire

from ..proc import read_line
from .collector import Readings
from .poller import Poller

_POLL_EVERY_S = 1.0
# Reading an error counter sends a command to the firmware, and the port's state matters more.
_POLLS_PER_COUNTER_READ = 4
# Each port costs a thread, and a host can have hundreds of virtual functions.
_MAX_PORTS = 128
# Longer than a transport's timeout, 4.3 s at NCCL_IB_TIMEOUT=20, so that its retries make one burst.
_BURST_GAP_NS = 10_000_000_000
# Virtual functions come and go with containers, so a port that has vanished is not kept for ever.
_REMOVED_KEPT_NS = 3600 * 1_000_000_000
_REMOVED = "REMOVED"
# In ACTIVE_DEFER the link is retraining, and has not yet been given up.
UP = ("ACTIVE", "ACTIVE_DEFER")
# This leaves out counters that grow under congestion, with a slow receiver, or when a job is torn down.
_ERROR_COUNTERS = (
    "counters/link_downed",
    "counters/link_error_recovery",
    "counters/symbol_error",
    "counters/port_rcv_errors",
    "counters/local_link_integrity_errors",
    "counters/excessive_buffer_overrun_errors",
    "hw_counters/local_ack_timeout_err",
    "hw_counters/req_transport_retries_exceeded",
    "hw_counters/rx_icrc_encapsulated",
)


class _State(NamedTuple):
    text: str
    down_at_ns: int | None


class _Burst(NamedTuple):
    growth: dict[str, int]
    at_ns: int


class Infiniband:
    name, period_s = "infiniband", 2.0

    def __init__(self, sysfs: Path, closed: threading.Event) -> None:
        self._devices, self._closed = sysfs / "class/infiniband", closed
        self._ports: dict[str, _Port] = {}

    def ports(self) -> list[wire.Port]:
        return [port.health() for port in self._ports.values() if port.state.text and not port.forgotten]

    def collect(self, pids: Collection[int]) -> Readings:
        ports = {name: port for name, port in self._ports.items() if not port.forgotten}
        for device in _names_in(self._devices):
            for number in _names_in(f"{self._devices}/{device}/ports"):
                name = f"{device}:{number}"
                if name not in ports and len(ports) < _MAX_PORTS:
                    ports[name] = _Port(name, self._devices / device / "ports" / number, self._closed)
                    self._ports = dict(sorted(ports.items()))  # at once, in case the next listing fails
        self._ports = dict(sorted(ports.items()))
        return Readings(devices=list(self._ports.values()))


class _Port(Poller):
    """Polls one port on its own thread, because a read blocks for as long as the adapter's firmware does."""

    def __init__(self, name: str, path: Path, closed: threading.Event) -> None:
        super().__init__(name, self._poll_port, closed)
        self._path = str(path)
        self.state = _State("", None)
        self.forgotten = False
        self._seen_up = False
        self._polls_since_up = 0
        self._totals: dict[str, int] = {}
        self._burst: _Burst | None = None
        self.start()

    def health(self) -> wire.Port:
        state, burst, now_ns = self.state, self._burst, time.monotonic_ns()
        port = wire.Port(name=self.name, state=state.text)
        if state.down_at_ns is not None:
            port.down_ns = now_ns - state.down_at_ns
        if burst is not None:
            port.errors.update(burst.growth)
            port.errors_age_ns = now_ns - burst.at_ns
        return port

    def _poll_port(self) -> float | None:
        try:
            text = self._read("state").rpartition(" ")[2]  # as in "4: ACTIVE"
        except FileNotFoundError:
            text = _REMOVED
        if not text:
            raise ValueError("the port's state file is empty")
        now_ns = time.monotonic_ns()
        down_at_ns = (self.state.down_at_ns or now_ns) if self._seen_up and text not in UP else None
        if text == _REMOVED and (down_at_ns is None or now_ns - down_at_ns > _REMOVED_KEPT_NS):
            self.forgotten = True
            return None
        self._seen_up |= text in UP
        self.state = _State(text, down_at_ns)
        if self._seen_up:
            if self._polls_since_up % _POLLS_PER_COUNTER_READ == 0:
                self._count_errors()
            self._polls_since_up += 1
        return _POLL_EVERY_S

    def _count_errors(self) -> None:
        for counter in _ERROR_COUNTERS:
            # Drivers differ in the counters they have, and some answer "N/A (no PMA)".
            with contextlib.suppress(OSError, ValueError):
                total = int(self._read(counter))
                grown = total - self._totals.get(counter, total)
                self._totals[counter] = total
                if 0 < grown < 1 << 63:  # a failed query can read as all ones
                    self._add_to_burst(counter.partition("/")[2], grown)

    def _add_to_burst(self, counter: str, grown: int) -> None:
        now_ns, burst = time.monotonic_ns(), self._burst
        growth = burst.growth if burst is not None and now_ns - burst.at_ns < _BURST_GAP_NS else {}
        self._burst = _Burst(growth | {counter: min(growth.get(counter, 0) + grown, 1 << 63)}, now_ns)

    def _read(self, name: str) -> str:
        return self.call(read_line, f"{self._path}/{name}").decode("ascii").strip()


def _names_in(directory: Path | str) -> list[str]:
    try:
        return sorted(name for name in os.listdir(directory) if name.isascii())
    except (FileNotFoundError, NotADirectoryError):
        return []
