"""Ranks that have come to rest: NCCL's link counters, the state of their TCP connections, and their GPUs' use."""

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ccld_proto.v1 import telemetry_pb2 as wire

from .collectors._hardware import Hardware
from .collectors._tcp import SocketReading, read_sockets
from .collectors._utilisation import Use
from .ranks.rank import Rank
from .ring import layout
from .ring.layout import Rows
from .ring.reader import BadRing

_READ_EVERY_S = 0.5
# Once nothing has moved for so long, the node's socket tables are read less often.
_SETTLED_AFTER_S, _SETTLED_READ_EVERY_S = 30.0, 3.0
# Sixteen full tables. Surveys that have more to tell wait for the next report.
_LINKS_PER_REPORT = 32768
_LINK_COLUMNS = ("route", "communicator", "posted", "moved", "done", "peer_wait")


@dataclass
class _Subject:
    pid: int
    began: float
    moved_at: float
    sockets: SocketReading | None = None
    links: int | None = None  # a hash of them
    told: object = None
    told_at: float = 0.0


class Surveys:
    def __init__(self, hardware: Hardware | None = None) -> None:
        self._hardware = hardware
        self._subjects: dict[tuple[int, int], _Subject] = {}
        self._reader: threading.Thread | None = None
        self._read_at = 0.0

    def change_stream(self, hardware: Hardware | None) -> None:
        """Tell links and sockets again, though they have not changed."""
        self._hardware = hardware
        for subject in self._subjects.values():
            subject.told = None

    def report(self, ranks: Sequence[Rank]) -> Iterator[wire.Survey]:
        now = time.monotonic()
        keys = [(rank.process, rank.progress) for rank in ranks]
        self._subjects = {
            key: self._subjects.get(key) or _Subject(rank.pid, now, now) for key, rank in zip(keys, ranks, strict=True)
        }
        began = {subject.pid: subject.began for subject in self._subjects.values()}
        uses = self._hardware.follow_gpu_use(began) if self._hardware else {}
        room = _LINKS_PER_REPORT
        # Those that were put off go first.
        for rank, subject in sorted(zip(ranks, self._subjects.values(), strict=True), key=lambda pair: pair[1].told_at):
            rows = _read_links(rank)
            links = hash(tuple(rows[name].tobytes() for name in _LINK_COLUMNS))
            sockets = subject.sockets.sockets if subject.sockets else None
            if subject.links not in (None, links):
                subject.moved_at = now
            subject.links = links
            # Stillness is known only up to the last look at the sockets.
            until = max(min(self._read_at, now), subject.began)
            use = uses.get(subject.pid, Use())
            survey = wire.Survey(
                process=rank.process,
                watched_ns=int((until - subject.began) * 1e9),
                still_ns=int(max(until - subject.moved_at, 0) * 1e9),
                gpu_use=use.kind,
                gpu_use_ns=int(use.lasted_s * 1e9),
                gpu_readable=use.readable,
            )
            if subject.told != (links, sockets):
                if len(rows) > room:
                    continue
                subject.told, subject.told_at, room = (links, sockets), now, room - len(rows)
                survey.MergeFrom(wire.Survey(links=_links(rows), sockets=sockets))
            yield survey
        if ranks and not (self._reader and self._reader.is_alive()):
            self._reader = threading.Thread(target=self._follow, name="ccld-sockets", daemon=True)
            self._reader.start()

    def _follow(self) -> None:
        while subjects := list(self._subjects.values()):
            readings = read_sockets([subject.pid for subject in subjects if subject.pid])
            now = time.monotonic()
            for subject in subjects:
                before, subject.sockets = subject.sockets, readings.get(subject.pid, subject.sockets)
                if before and subject.sockets and before.traffic != subject.sockets.traffic:
                    subject.moved_at = now
            self._read_at = now
            settled = all(now - subject.moved_at > _SETTLED_AFTER_S for subject in subjects)
            time.sleep(_SETTLED_READ_EVERY_S if settled else _READ_EVERY_S)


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
