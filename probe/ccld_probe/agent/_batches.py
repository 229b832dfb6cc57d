"""Turns a node's state into batches, remembering what one stream has already been told."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ccld_proto import tables
from ccld_proto.v1 import telemetry_pb2 as wire

from ._snapshot import snapshot
from ._told import Told
from .ranks.node import PEERS_SENT_ON_THE_MOVE, Details, Node
from .ranks.rank import Rank
from .ring import layout
from .ring.layout import Rows

_RANKS_PER_BATCH = 16
# A rank with every table of its ring full has under 2 MB to say, nearly all of it calls. Past so many of those, a batch
# has fewer ranks, and so stays under 8 MB.
_MANY_CALLS, _RANKS_PER_BATCH_OF_MANY_CALLS = 32768, 4
# As many as an agent has rings.
_WITHDRAWALS_REPEATED = 512
HARDWARE_EVERY_S = 10.0
# Clocks change all the time, but a large change may explain a slow rank, and so may NVML's reasons for one: the power
# brake, heat by hardware or software, any other slowdown by hardware, and clocks that someone has set.
_CLOCKS_EVERY_S = 2.0
_CLOCK_CHANGE_SHARE = 0.1
_SLOWING_REASONS = 0x80 | 0x40 | 0x20 | 0x8 | 0x2


@dataclass(slots=True)
class _Process:
    details: Details | None = None
    tcp_flows: Sequence[wire.Flow] = ()
    standstill: int | None = None  # the `progress` of its latest


class Encoder:
    """One for each stream, since a new stream may lead to an analyzer that knows nothing."""

    def __init__(self, host: str, *, earlier: "Encoder | None" = None) -> None:
        """`earlier` is that of the stream before, which may have broken before it said that a process was withdrawn."""
        self._host = host
        self.buried: set[int] = set()  # the processes whose death has been told
        self._processes: dict[int, _Process] = {}  # in the order of the latest node's ranks
        self._order: list[int] = []
        self._details: list[Details] = []
        self._positions, self._paces = Told(tables.POSITION, "communicator"), Told(tables.PACE)
        self._peers = Told(tables.PEER, "communicator", "peer")
        self._plans = Told(tables.PLAN, "sequence")
        self._calls = Told(tables.POSITION, "communicator", compared_bytes=16)  # `calls` and `settled_call`
        self._withdrawn: deque[int] = deque(maxlen=_WITHDRAWALS_REPEATED)
        self._inherited: list[int] = [*earlier._inherited, *earlier._withdrawn, *earlier._order] if earlier else []
        self._health: object = None
        self._health_at = -math.inf
        self._clocks: list[tuple[int, int]] = []

    def batches(
        self, ranks: Sequence[Rank], gpus: Mapping[int, wire.Gpu], *, shedding: bool = False
    ) -> list[wire.Batch]:
        return self.encode(snapshot(ranks, gpus, self.buried), shedding=shedding)

    def encode(self, node: Node, *, shedding: bool = False) -> list[wire.Batch]:
        """At least one, so that the analyzer hears from an idle node. All of them must be sent, and in order."""
        order = node.ranks["process"].tolist()
        withdrawn = self._reorder(order) if order != self._order or self._inherited else []
        # Before this node's deaths are added to `buried`.
        places = [at for at, one in enumerate(order) if one not in self.buried] if self.buried else range(len(order))
        updates = self._updates(node, places, shedding=shedding)
        resting = node.ranks["flags"] & tables.STANDSTILL != 0
        rows = {
            "ranks": node.ranks,
            "positions": self._positions.news(node.positions),
            "peers": self._peers.news(node.peers, _waiting(node.peers, resting), tell_new=True),
            "marks": node.marks,
        }
        if len(node.plans):  # while shedding too, since they tell a long pass from a stall
            rows["plans"] = self._plans.news(node.plans)
        if not shedding:
            rows.update(timings=node.timings, flows=node.flows, paces=self._paces.news(node.paces))
            if len(node.periods):
                rows.update(periods=node.periods, totals=node.totals, samples=node.samples)
        if np.count_nonzero(resting):
            rows.update(self._standstills(node, resting))
        return self._divide(withdrawn, places, updates, rows)

    def add_hardware(self, batches: Sequence[wire.Batch], hardware: wire.Hardware, now: float) -> None:
        """The analyzer keeps a host's health only while it knows of ranks there."""
        health = (
            [(gpu.gpu, bool(gpu.unresponsive_ns), [(e.kind, e.value) for e in gpu.events]) for gpu in hardware.gpus],
            [(port.name, port.state, dict(port.errors)) for port in hardware.ports],
            list(hardware.collectors),
        )
        newcomers = any(update.HasField("identity") for batch in batches for update in batch.ranks)
        clocks = [(gpu.sm_mhz, gpu.throttle_reasons & _SLOWING_REASONS) for gpu in hardware.gpus]
        every_s = _CLOCKS_EVERY_S if any(map(_has_shifted, self._clocks, clocks)) else HARDWARE_EVERY_S
        if newcomers or health != self._health or now - self._health_at >= every_s:
            self._health, self._clocks, self._health_at = health, clocks, now
            batches[-1].hardware.CopyFrom(hardware)

    def _reorder(self, order: list[int]) -> list[int]:
        """Returns the processes to withdraw: their rings were removed, or they have joined another world."""
        places = {process: place for place, process in enumerate(order)}
        known = dict.fromkeys([*self._inherited, *self._order])
        withdrawn = [process for process in known if process not in places and process not in self.buried]
        if self._order:
            moves = np.array([places.get(process, -1) for process in self._order])
            for told in (self._positions, self._paces, self._peers, self._calls, self._plans):
                told.renumber(moves)
        self._processes = {process: self._processes.get(process) or _Process() for process in order}
        self._order, self._details, self._inherited = order, [], []
        self._withdrawn.extend(withdrawn)
        self.buried &= places.keys()
        return withdrawn

    def _updates(self, node: Node, places: Sequence[int], *, shedding: bool) -> dict[int, wire.RankUpdate]:
        """By place, the news for which no table has room."""
        details, tcp_flows = list(node.details), {} if shedding else node.tcp_flows
        if details == self._details and not tcp_flows:
            return {}
        self._details, updates = details, {}
        states = layout.tuples(node.ranks, "process", "liveness", "liveness_ns", "progress")
        for place in places:
            process, liveness, liveness_ns, progress = states[place]
            told, now, update = self._processes[process], details[place], wire.RankUpdate()
            news = now is not told.details and _add_details(update, told.details, now, node.now_ns)
            told.details = now
            if (flows := tcp_flows.get(place)) and flows is not told.tcp_flows:
                told.tcp_flows, news = flows, True
                update.flows.extend(flows)
            if news:
                update.process, update.progress, update.exception = process, progress, now.exception
                update.liveness, update.liveness_ns = liveness, liveness_ns
                update.joining_with.extend(now.joining_with)
                updates[place] = update
        return updates

    def _standstills(self, node: Node, resting: Rows) -> dict[str, Rows]:
        """The table of ranks, flagged only where a standstill is due, and those standstills' rows."""
        states, due = layout.tuples(node.ranks, "process", "progress", "liveness"), []
        for place in resting.nonzero()[0].tolist():
            process, progress, liveness = states[place]
            told = self._processes[process]
            if process not in self.buried and (told.standstill != progress or liveness == wire.LIVENESS_DEAD):
                told.standstill = progress
                due.append(place)
            if liveness == wire.LIVENESS_DEAD:
                self.buried.add(process)
        ranks = layout.converted(node.ranks, tables.RANK)
        flags = ranks["flags"]
        flags &= ~np.uint32(tables.STANDSTILL)
        if not due:
            return {"ranks": ranks}
        flags[due] |= tables.STANDSTILL
        waiting = (flags & tables.STANDSTILL == 0)[node.positions["rank"]]
        standstill = node.standstill(due, self._calls.news(node.positions, waiting))
        flags[list(standstill.unconfirmed)] |= tables.UNCONFIRMED
        return {"ranks": ranks, "pending": standstill.pending, "calls": standstill.calls}

    def _divide(
        self, withdrawn: list[int], places: Sequence[int], updates: dict[int, wire.RankUpdate], rows: dict[str, Rows]
    ) -> list[wire.Batch]:
        most = _RANKS_PER_BATCH_OF_MANY_CALLS if len(rows.get("calls", ())) > _MANY_CALLS else _RANKS_PER_BATCH
        batches, gone = [], len(withdrawn)
        for first in range(0, max(gone + len(places), 1), most):
            chosen = places[max(first - gone, 0) : max(first + most - gone, 0)]
            batch = wire.Batch(host=self._host, answers_requests=True)
            for process in withdrawn[first : first + most]:
                batch.ranks.add(process=process, withdrawn=True)
            if updates:
                batch.ranks.extend(updates[place] for place in chosen if place in updates)
            packed = batch.tables
            packed.SetInParent()
            for name, table in (rows if len(chosen) == len(self._order) else _only(rows, chosen)).items():
                setattr(packed, name, table.tobytes())
            batches.append(batch)
        return batches


def _has_shifted(before: tuple[int, int], after: tuple[int, int]) -> bool:
    (mhz_before, reasons_before), (mhz, reasons) = before, after
    return reasons != reasons_before or abs(mhz - mhz_before) > _CLOCK_CHANGE_SHARE * mhz_before


def _add_details(update: wire.RankUpdate, before: Details | None, now: Details, now_ns: int) -> bool:
    """Returns whether there is any news."""
    if before is None or before.identity != now.identity:
        update.identity.CopyFrom(now.identity)
        update.identity.age_ns = max(now_ns - now.opened_ns, 0)
    if before is None:
        update.memberships.extend(now.memberships)
        return True
    known = {one.number: one for one in before.memberships}
    for one in now.memberships:
        if (earlier := known.pop(one.number, None)) is not one and earlier != one:
            update.memberships.append(one)
    update.forgotten.extend(known)
    same_texts = before.exception == now.exception and list(before.joining_with) == list(now.joining_with)
    return bool(update.ListFields()) or not same_texts


def _waiting(peers: Rows, resting: Rows) -> Rows | None:
    """A mask of the peers whose counts wait for a standstill, if any may."""
    ranks = peers["rank"]
    if len(peers) <= PEERS_SENT_ON_THE_MOVE or max(np.bincount(ranks).tolist()) <= PEERS_SENT_ON_THE_MOVE:
        return None
    members = ranks.astype(np.uint64) << 32 | peers["communicator"]
    _, which, widths = np.unique(members, return_inverse=True, return_counts=True)
    return np.asarray((widths[which] > PEERS_SENT_ON_THE_MOVE) & ~resting[ranks])


def _only(rows: Mapping[str, Rows], places: Sequence[int]) -> dict[str, Rows]:
    """The tables of these ranks alone."""
    moves = np.full(len(rows["ranks"]), -1)
    moves[list(places)] = range(len(places))
    chosen = {"ranks": rows["ranks"].compress(moves >= 0)}
    for name in rows.keys() - {"ranks"}:
        ranks = moves[rows[name]["rank"]]
        chosen[name] = rows[name].compress(ranks >= 0)
        chosen[name]["rank"] = ranks[ranks >= 0]
    return chosen
