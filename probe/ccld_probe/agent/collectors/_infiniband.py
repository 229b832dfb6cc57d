"""The state and error counters of InfiniBand and RoCE ports, from sysfs."""

import contextlib
import os
import threading
import time
from pathlib import Path
from typing import NamedTuple

from ccld_proto.v1 import telemetry_pb2 as wire

from ..proc import read_line
from ._poller import Poller

_LOOK_EVERY_S = 1.0
_LIST_EVERY_S = 2.0
# Each error counter is a command to the firmware, and they only add to what a port's state says.
_LOOKS_PER_COUNT = 4
# Each costs a thread, and a host can have hundreds of virtual functions.
_MOST_PORTS = 128
# Longer than a transport's timeout, 4.3 s at NCCL_IB_TIMEOUT=20, so that its retries make one burst.
_BURST_GAP_NS = 10_000_000_000
# Virtual functions come and go with containers, so a port that has vanished is not kept for ever.
_REMOVED_KEPT_NS = 3600 * 1_000_000_000
_REMOVED = "REMOVED"
# In ACTIVE_DEFER the link is retraining, and has not yet been given up.
UP = ("ACTIVE", "ACTIVE_DEFER")
# Not those that grow under congestion, with a slow receiver, or when a job is torn down.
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
    word: str
    down_at_ns: int | None


class _Burst(NamedTuple):
    growth: dict[str, int]
    at_ns: int


class Infiniband:
    def __init__(self, sysfs: Path, closed: threading.Event) -> None:
        self._devices, self._closed = sysfs / "class/infiniband", closed
        self._ports: dict[str, _Port] = {}
        self._poller = Poller("sysfs", closed)
        self._poller.start(self._list)

    def ports(self) -> list[wire.Port]:
        return [port.health() for port in self._ports.values() if port.state.word and not port.forgotten]

    def looks(self) -> int:
        return min([self._poller.looks, *(port.poller.looks for port in self._ports.values() if not port.forgotten)])

    def troubles(self) -> list[str]:
        return [self._poller.trouble(), *(port.poller.trouble() for port in self._ports.values())]

    def _list(self) -> float:
        ports = {name: port for name, port in self._ports.items() if not port.forgotten}
        for device in self._poller.ask(_names_in, self._devices):
            for number in self._poller.ask(_names_in, f"{self._devices}/{device}/ports"):
                name = f"{device}:{number}"
                if name not in ports and len(ports) < _MOST_PORTS:
                    ports[name] = _Port(name, self._devices / device / "ports" / number, self._closed)
                    self._ports = dict(sorted(ports.items()))  # at once, in case the next listing fails
        self._ports = dict(sorted(ports.items()))
        return _LIST_EVERY_S


class _Port:
    """Has its own thread, because a read goes to the adapter's firmware, and waits as long as that does."""

    def __init__(self, name: str, path: Path, closed: threading.Event) -> None:
        self._name, self._path = name, str(path)
        self.state = _State("", None)
        self.forgotten = False
        self._seen_up = False
        self._looks_since_up = 0
        self._totals: dict[str, int] = {}
        self._burst: _Burst | None = None
        self.poller = Poller(name, closed)
        self.poller.start(self._look)

    def health(self) -> wire.Port:
        state, burst, now_ns = self.state, self._burst, time.monotonic_ns()
        port = wire.Port(name=self._name, state=state.word)
        if state.down_at_ns is not None:
            port.down_ns = now_ns - state.down_at_ns
        if burst is not None:
            port.errors.update(burst.growth)
            port.errors_age_ns = now_ns - burst.at_ns
        return port

    def _look(self) -> float | None:
        try:
            word = self._read("state").rpartition(" ")[2]  # as in "4: ACTIVE"
        except FileNotFoundError:
            word = _REMOVED
        if not word:
            raise ValueError("its state is empty")
        now_ns = time.monotonic_ns()
        down_at_ns = (self.state.down_at_ns or now_ns) if self._seen_up and word not in UP else None
        if word == _REMOVED and (down_at_ns is None or now_ns - down_at_ns > _REMOVED_KEPT_NS):
            self.forgotten = True
            return None
        self._seen_up |= word in UP
        self.state = _State(word, down_at_ns)
        if self._seen_up:
            if self._looks_since_up % _LOOKS_PER_COUNT == 0:
                self._count_errors()
            self._looks_since_up += 1
        return _LOOK_EVERY_S

    def _count_errors(self) -> None:
        for counter in _ERROR_COUNTERS:
            # Drivers differ in the counters they have, and some answer "N/A (no PMA)".
            with contextlib.suppress(OSError, ValueError):
                total = int(self._read(counter))
                grown = total - self._totals.get(counter, total)
                self._totals[counter] = total
                if 0 < grown < 1 << 63:  # a failed query can read as all ones
                    self._note(counter.partition("/")[2], grown)

    def _note(self, counter: str, grown: int) -> None:
        now_ns, burst = time.monotonic_ns(), self._burst
        growth = burst.growth if burst is not None and now_ns - burst.at_ns < _BURST_GAP_NS else {}
        self._burst = _Burst(growth | {counter: min(growth.get(counter, 0) + grown, 1 << 63)}, now_ns)

    def _read(self, name: str) -> str:
        return self.poller.ask(read_line, f"{self._path}/{name}").decode("ascii").strip()


def _names_in(directory: Path | str) -> list[str]:
    try:
        return sorted(name for name in os.listdir(directory) if name.isascii())
    except (FileNotFoundError, NotADirectoryError):
        return []
