"""Surveys of quiet ranks: their NCCL link counters, the state of their TCP connections, and their GPUs' use."""

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ccld_proto.v1 import telemetry_pb2 as wire

from ..collectors.collector import CollectorPoller
from ..collectors.nvml import Nvml
from ..collectors.tcp_sockets import TcpSockets
from ..collectors.utilisation import Use
from ..ranks.rank import Rank
from ..ring import layout
from ..ring.layout import Rows
from ..ring.reader import BadRing

# Once nothing has moved for this long, the host's sockets are polled less often.
_SETTLED_AFTER_S, _SETTLED_PERIOD_S = 30.0, 3.0
# Sixteen full link tables. Surveys that do not fit wait for the next report.
_LINKS_PER_REPORT = 32768
_LINK_COLUMNS = ("route", "communicator", "posted", "moved", "done", "peer_wait")


@dataclass
class _Subject:
    pid: int
    began: float
    moved_at: float
    sockets: wire.Sockets | None = None
    links: int | None = None  # a hash of the link counters
    sent: object = None
    sent_at: float = 0.0


class Surveys:
    def __init__(self) -> None:
        self._subjects: dict[tuple[int, int], _Subject] = {}
        self._sockets = TcpSockets()
        self._poller = CollectorPoller(self._sockets, threading.Event())

    def resend(self) -> None:
        """Put links and sockets in the next report even if they have not changed, for a new stream."""
        for subject in self._subjects.values():
            subject.sent = None

    def report(self, ranks: Sequence[Rank], nvml: Nvml | None = None) -> Iterator[wire.Survey]:
        """Yield a survey of each of these ranks, and stop surveying all others."""
        now = time.monotonic()
        keys = [(rank.process, rank.progress) for rank in ranks]
        self._subjects = {
            key: self._subjects.get(key) or _Subject(rank.pid, now, now) for key, rank in zip(keys, ranks, strict=True)
        }
        began = {subject.pid: subject.began for subject in self._subjects.values()}
        uses = nvml.watch_use(began) if nvml else {}
        read_at, readings = self._poller.read_at, self._poller.readings.sockets
        room = _LINKS_PER_REPORT
        # Surveys that did not fit in the last report go first.
        for rank, subject in sorted(zip(ranks, self._subjects.values(), strict=True), key=lambda pair: pair[1].sent_at):
            rows = _read_links(rank)
            links = hash(tuple(rows[name].tobytes() for name in _LINK_COLUMNS))
            if (reading := readings.get(subject.pid)) and read_at >= subject.began:
                subject.sockets, subject.moved_at = reading.sockets, max(subject.moved_at, reading.moved_at)
            if subject.links not in (None, links):
                subject.moved_at = now
            subject.links = links
            # The absence of traffic is known only up to the latest poll of the sockets.
            until = max(min(read_at, now), subject.began)
            use = uses.get(subject.pid, Use())
            survey = wire.Survey(
                process=rank.process,
                watched_ns=int((until - subject.began) * 1e9),
                still_ns=int(max(until - subject.moved_at, 0) * 1e9),
                gpu_use=use.kind,
                gpu_use_ns=int(use.lasted_s * 1e9),
                gpu_readable=use.readable,
            )
            if subject.sent != (links, subject.sockets):
                if len(rows) > room:
                    continue
                subject.sent, subject.sent_at, room = (links, subject.sockets), now, room - len(rows)
                survey.MergeFrom(wire.Survey(links=_links(rows), sockets=subject.sockets))
            yield survey
        settled = all(now - subject.moved_at > _SETTLED_AFTER_S for subject in self._subjects.values())
        self._sockets.period_s = _SETTLED_PERIOD_S if settled else TcpSockets.period_s
        self._poller.watch(frozenset(began))


def _read_links(rank: Rank) -> Rows:
    with contextlib.suppress(BadRing, OSError):
        return rank.ring.links()
    return np.empty(0, layout.LINK)


def _links(rows: Rows) -> list[wire.Link]:
    return [
        wire.Link(
            communicator=communicator,
            peer=route & 0xFFFFFF,
            channel=route >> 24 & 0x7F,
            sending=not route >> 31,
            posted=posted,
            moved=moved,
            done=done,
            peer_wait=bool(peer_wait),
        )
        for route, communicator, posted, moved, done, peer_wait in layout.tuples(rows, *_LINK_COLUMNS)
    ]
