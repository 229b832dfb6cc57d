"""The NVIDIA driver's lines in the kernel's log. They outlive attempts and jobs, so they are placed by their time."""

import re
from collections.abc import Hashable, Iterator
from itertools import chain
from typing import NamedTuple

from ...diagnosis.gpu_events import FALLEN_XID, spelled_action
from .._evidence import Evidence, Xid
from .._hardware import recovery_action
from ._attempts import Attempt, Span
from ._lines import Keyword, Line
from ._prefixes import ZONES_S, clock_of, later_by, quoted, short_host, time_in

_MOST_EVENTS = 20_000
# For clocks that differ, and for `dmesg -T`, which drifts.
_LEEWAY_S = 900
# For clocks that are kept in step.
_SKEW_S = 60

_PCI = r"(?P<domain>[\da-fA-F]{4,8}):(?P<slot>[\da-fA-F]{2}:[\da-fA-F]{2})"
# NVRM: Xid (PCI:0000:3b:00): 79, pid=4321, name=python, GPU has fallen off the bus.
# NVRM: Xid (0000:3b:00): 14, Channel 00000001
_XID = re.compile(rf"NVRM: Xid \((?:PCI:)?{_PCI}[^)]{{0,40}}\): (?P<code>\d{{1,3}}),(?: pid='?(?P<pid>\d{{1,9}})\b)?.*")
# NVRM: GPU 0000:3b:00.0: GPU has fallen off the bus.
# NVRM: The NVIDIA GPU 0000:3b:00.0, and two lines on, NVRM: fallen off the bus and is not responding to commands.
_GPU = re.compile(rf"NVRM: (?:The NVIDIA )?GPU (?:at )?{_PCI}\.\d.*")
# NVRM: GPU at PCI:0000:3b:00: GPU-00000000-0000-0000-0000-000000000000
_UUID = re.compile(rf"NVRM: GPU at PCI:{_PCI}: (?P<uuid>GPU-[\da-f-]{{36}})")
# nvidia-nvswitch1: SXid (PCI:0000:05:00.0): 20034, Fatal, Link 32 LTSSM Fault Up
# Unable to determine the device handle for GPU0000:3B:00.0: Unknown Error
_OTHER = re.compile(r"SXid \(\S+\): \d+, Fatal.*|Unable to determine the device handle for GPU.*")
# NVRM: loading NVIDIA UNIX x86_64 Kernel Module  550.54.15  Tue Mar  5 22:23:56 UTC 2024
_LOADED = "NVRM: loading NVIDIA"
# Mar 09 10:15:02 node-a kernel: ...
_SYSLOG_HOST = re.compile(r":\d\d\S* (\w[\w.-]{0,252}) kernel:", re.ASCII)


class _Event(NamedTuple):
    xid: Xid  # of code 0 for trouble that is no GPU's Xid
    at: int | None
    file: str
    boot: int


class Kernel:
    keywords: tuple[Keyword, ...] = (b"NVRM: ", b"SXid (", b"determine the device handle")

    def __init__(self) -> None:
        self._events: dict[Hashable, _Event] = {}
        self._uuids: dict[tuple[str, str | None, str], str] = {}
        self._boots: dict[tuple[str, str | None], int] = {}
        self.file = ""
        self.lines = 0

    def read(self, line: Line) -> None:
        text = line.text
        host = short_host(syslog[1]) if (syslog := _SYSLOG_HOST.search(text)) else line.origin.host
        self.lines += "NVRM: " in text or "SXid (" in text
        boot = self._boots.get((self.file, host), 0)
        if _LOADED in text and len(self._boots) < _MOST_EVENTS:
            self._boots[self.file, host] = boot + 1
        if match := _XID.search(text):
            xid = Xid(int(match["code"]), _pci(match), host, int(match["pid"] or 0) or None)
        elif (match := _GPU.search(text)) and _has_fallen(line):
            xid = Xid(FALLEN_XID, _pci(match), host)
        elif match := _OTHER.search(text):
            xid = Xid(0, "", host)
            self.lines += 1
        else:
            if (match := _UUID.search(text)) and len(self._uuids) < _MOST_EVENTS:
                self._uuids[self.file, host, _pci(match)] = match["uuid"]
            return
        # One is kept from each stretch of time: a GPU may report the same before, during and after the failure.
        at, xid = time_in(text), xid._replace(line=quoted(match[0]))
        key = self.file, host, xid.pci, xid.code, recovery_action(xid), boot, at and at // _LEEWAY_S
        if len(self._events) >= _MOST_EVENTS:
            del self._events[next(iter(self._events))]
        if key not in self._events or xid.pid:
            self._events[key] = _Event(xid, at, self.file, boot)

    def fold(self, evidence: Evidence, attempt: Attempt, hosts: dict[str, str]) -> None:
        """`hosts` has the names of the job's hosts, by their addresses and by those names."""
        named = {file: _host_in(file, hosts) for file in {event.file for event in self._events.values()}}
        latest: dict[Hashable, Xid] = {}
        for xid, at, file, boot in self._events.values():
            host = hosts.get(xid.host, xid.host) if xid.host else named[file]
            dated = _dated(xid._replace(host=host), at, attempt, evidence)
            # With no time to go by, what came before a reboot is not held against the host.
            if dated.undated and boot < self._boots.get((file, xid.host), 0):
                dated = dated._replace(old=True, when="from before the driver was last loaded")
            if (action := recovery_action(xid)) is not None:
                dated = dated._replace(when=f"asking for {spelled_action(action)}, {dated.when}")
            key = host or file, xid.pci, xid.code, action
            latest[key] = min(dated, latest.get(key, dated), key=lambda one: (one.old, one.undated, one.late))
        evidence.xids += [xid for xid in latest.values() if xid.code]
        others = [xid for xid in latest.values() if not (xid.code or xid.old)]
        evidence.symptoms += [f"{xid.host or 'A host'} reports: {xid.line}" for xid in others[:4]]
        uuids = {(host or named.get(file), pci): uuid for (file, host, pci), uuid in self._uuids.items()}
        for process in evidence.processes.values() if uuids else ():
            if process.host and process.pci:
                process.gpu_uuid = process.gpu_uuid or uuids.get((process.host, process.pci))


def _dated(xid: Xid, at: int | None, attempt: Attempt, evidence: Evidence) -> Xid:
    """By the job's log, which is taken to be in the kernel's zone, or else by the dumps, which are in UTC."""
    if at is None:
        return xid._replace(undated=True, when="with no date")
    if attempt.span:
        spans = [attempt.span]
    elif times := evidence.dumps_span:
        spans = [Span(*(clock_of(one, local=local) for one in times)) for local in (False, True)]
    else:
        return xid._replace(undated=True, when="but no file tells when the job ran")
    if near := next((span for span in spans if span.distance(at) <= _LEEWAY_S), None):
        late = later_by(at, near.end if attempt.failed_at is None else attempt.failed_at) > _SKEW_S
        return xid._replace(late=late, when="after the job had failed" if late else "at the time that the job stopped")
    if not attempt.span and spans[0].distance(at) <= ZONES_S + _LEEWAY_S:
        return xid._replace(undated=True, when="within hours of the dumps, in a time zone that no file gives")
    return xid._replace(old=True, when="not from the time of the failure")


def _pci(match: re.Match[str]) -> str:
    return f"{int(match['domain'], 16):04x}:{match['slot'].lower()}.0"


def _has_fallen(line: Line) -> bool:
    texts: Iterator[str] = chain([line.text], line.after(2 if "The NVIDIA GPU" in line.text else 0))
    return any("fallen off the bus" in text for text in texts)


def _host_in(file: str, hosts: dict[str, str]) -> str | None:
    """dmesg names no host, but its file may: dmesg-node-a.txt, or node-a/dmesg."""
    found = {
        host
        for name, host in hosts.items()
        if name in file and re.search(rf"(?<![A-Za-z\d]){re.escape(name)}(?![A-Za-z\d]|-\d)", file)
    }
    return found.pop() if len(found) == 1 else None
