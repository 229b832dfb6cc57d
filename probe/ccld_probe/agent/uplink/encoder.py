"""The encoder, which turns the state of a host's ranks into batches that hold only what has changed."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ccld_proto import tables
from ccld_proto.v1 import telemetry_pb2 as wire

from ..ranks.node import MAX_PEERS_SENT_WHILE_ACTIVE, Details, Node
from ..ranks.rank import Rank
from ..ring import layout
from ..ring.layout import Rows
from .sent_rows import SentRows
from .snapshot import ReadingsByPid, snapshot

_RANKS_PER_BATCH = 16
# A rank whose ring is full sends under 2 MB, nearly all of it calls. With this many calls in a report, each batch holds
# fewer ranks, so that it stays under 8 MB.
_MANY_CALLS, _RANKS_PER_BATCH_OF_MANY_CALLS = 32768, 4
# An agent has at most this many rings.
_WITHDRAWALS_REPEATED = 512
HARDWARE_EVERY_S = 10.0
# GPU clocks change all the time, so they are sent early only if they may explain a slow rank: after a large change, or
# a change in NVML's reasons for slowing (power brake, heat, other hardware slowdown, or clocks set by a user).
_CLOCKS_EVERY_S = 2.0
_CLOCK_CHANGE_SHARE = 0.1
_SLOWING_REASONS = 0x80 | 0x40 | 0x20 | 0x8 | 0x2


@dataclass(slots=True)
class _Process:
    details: Details | None = None
    tcp_flows: Sequence[wire.Flow] = ()
    standstill: int | None = None  # the rank's activity at the last standstill that was sent


class Encoder:
    """Encodes the batches of one stream. Use a new one for each stream, whose analyzer may know nothing yet."""

    def __init__(self, host: str, *, earlier: "Encoder | None" = None) -> None:
        """Take the previous stream's encoder as `earlier`, to report again which of its ranks are gone."""
        self._host = host
        self.reported_dead: set[int] = set()  # the processes whose death has been sent
        self._processes: dict[int, _Process] = {}  # in the order of the latest node's ranks
        self._order: list[int] = []
        self._details: list[Details] = []
        self._positions, self._paces = SentRows(tables.POSITION, "communicator"), SentRows(tables.PACE)
        self._peers = SentRows(tables.PEER, "communicator", "peer")
        self._plans = SentRows(tables.PLAN, "sequence")
        self._calls = SentRows(tables.POSITION, "communicator", compared_bytes=16)  # `calls` and `settled_call`
        self._withdrawn: deque[int] = deque(maxlen=_WITHDRAWALS_REPEATED)
        self._inherited: list[int] = [*earlier._inherited, *earlier._withdrawn, *earlier._order] if earlier else []
        self._health: object = None
        self._health_at = -math.inf
        self._clocks: list[tuple[int, int]] = []

    def batches(
        self,
        ranks: Sequence[Rank],
        gpus: Mapping[int, wire.Gpu],
        readings: ReadingsByPid | None = None,
        *,
        shedding: bool = False,
    ) -> list[wire.Batch]:
        """Encode the ranks that were read from rings. `gpus` and each table of `readings` are keyed by pid."""
        return self.encode(snapshot(ranks, gpus, readings or {}, self.reported_dead), shedding=shedding)

    def encode(self, node: Node, *, shedding: bool = False) -> list[wire.Batch]:
        """Return a report's batches, which must all be sent, in order. Even a host with no ranks gets one."""
        order = node.ranks["process"].tolist()
        withdrawn = self._reorder(order) if order != self._order or self._inherited else []
        # This must come before `_standstills` notes the new deaths.
        places = (
            [at for at, one in enumerate(order) if one not in self.reported_dead]
            if self.reported_dead
            else range(len(order))
        )
        updates = self._updates(node, places, shedding=shedding)
        quiet = node.ranks["flags"] & tables.STANDSTILL != 0
        rows = {
            "ranks": node.ranks,
            "positions": self._positions.changed(node.positions),
            "peers": self._peers.changed(node.peers, _held_back(node.peers, quiet), send_new=True),
            "marks": node.marks,
        }
        if len(node.plans):  # even when shedding load, because plans tell a long pass from a stall
            rows["plans"] = self._plans.changed(node.plans)
        if not shedding:
            rows.update(timings=node.timings, flows=node.flows, paces=self._paces.changed(node.paces))
            rows.update({table.name: latest for table, latest in node.readings.items()})
            if len(node.periods):
                rows.update(periods=node.periods, totals=node.totals, samples=node.samples)
        if np.count_nonzero(quiet):
            rows.update(self._standstills(node, quiet))
        return self._divide(withdrawn, places, updates, rows)

    def add_hardware(self, batches: Sequence[wire.Batch], hardware: wire.Hardware, now: float) -> None:
        """Add the host's hardware health to the last batch, if it has changed or is due.

        Health is also added with each new rank, because the analyzer keeps it only for hosts where it knows ranks.
        """
        health = (
            [(gpu.gpu, bool(gpu.unresponsive_ns), [(e.kind, e.value) for e in gpu.events]) for gpu in hardware.gpus],
            [(port.name, port.state, dict(port.errors)) for port in hardware.ports],
            list(hardware.collectors),
        )
        new_ranks = any(update.HasField("identity") for batch in batches for update in batch.ranks)
        clocks = [(gpu.sm_mhz, gpu.throttle_reasons & _SLOWING_REASONS) for gpu in hardware.gpus]
        every_s = _CLOCKS_EVERY_S if any(map(_has_shifted, self._clocks, clocks)) else HARDWARE_EVERY_S
        if new_ranks or health != self._health or now - self._health_at >= every_s:
            self._health, self._clocks, self._health_at = health, clocks, now
            batches[-1].hardware.CopyFrom(hardware)

    def _reorder(self, order: list[int]) -> list[int]:
        """Adopt a new order of processes. Return those that are gone though their death was never sent."""
        places = {process: place for place, process in enumerate(order)}
        known = dict.fromkeys([*self._inherited, *self._order])
        withdrawn = [process for process in known if process not in places and process not in self.reported_dead]
        if self._order:
            moves = np.array([places.get(process, -1) for process in self._order])
            for sent in (self._positions, self._paces, self._peers, self._calls, self._plans):
                sent.renumber(moves)
        self._processes = {process: self._processes.get(process) or _Process() for process in order}
        self._order, self._details, self._inherited = order, [], []
        self._withdrawn.extend(withdrawn)
        self.reported_dead &= places.keys()
        return withdrawn

    def _updates(self, node: Node, places: Sequence[int], *, shedding: bool) -> dict[int, wire.RankUpdate]:
        """Return a RankUpdate, by the rank's index, for each rank with a change that does not fit in a table."""
        details, tcp_flows = list(node.details), {} if shedding else node.tcp_flows
        if details == self._details and not tcp_flows:
            return {}
        self._details, updates = details, {}
        states = layout.tuples(node.ranks, "process", "liveness", "liveness_ns", "progress")
        for place in places:
            process, liveness, liveness_ns, progress = states[place]
            sent, now, update = self._processes[process], details[place], wire.RankUpdate()
            changed = now is not sent.details and _add_details(update, sent.details, now, node.now_ns)
            sent.details = now
            if (flows := tcp_flows.get(place)) and flows is not sent.tcp_flows:
                sent.tcp_flows, changed = flows, True
                update.flows.extend(flows)
            if changed:
                update.process, update.progress, update.exception = process, progress, now.exception
                update.liveness, update.liveness_ns = liveness, liveness_ns
                update.joining_with.extend(now.joining_with)
                if now.losses is not None:
                    update.losses.CopyFrom(wire.Losses(**now.losses._asdict()))
                updates[place] = update
        return updates

    def _standstills(self, node: Node, quiet: Rows) -> dict[str, Rows]:
        """Return the unfinished operations and last calls of newly quiet or dead ranks, and flag only those ranks."""
        states, due = layout.tuples(node.ranks, "process", "progress", "liveness"), []
        for place in quiet.nonzero()[0].tolist():
            process, progress, liveness = states[place]
            sent, progress = self._processes[process], node.activity.get(place, progress)
            if process not in self.reported_dead and (sent.standstill != progress or liveness == wire.LIVENESS_DEAD):
                sent.standstill = progress
                due.append(place)
            if liveness == wire.LIVENESS_DEAD:
                self.reported_dead.add(process)
        ranks = layout.converted(node.ranks, tables.RANK)
        flags = ranks["flags"]
        flags &= ~np.uint32(tables.STANDSTILL)
        if not due:
            return {"ranks": ranks}
        flags[due] |= tables.STANDSTILL
        waiting = (flags & tables.STANDSTILL == 0)[node.positions["rank"]]
        standstill = node.standstill(due, self._calls.changed(node.positions, waiting))
        flags[list(standstill.unconfirmed)] |= tables.UNCONFIRMED
        return {"ranks": ranks, "pending": standstill.pending, "calls": standstill.calls}

    def _divide(
        self, withdrawn: list[int], places: Sequence[int], updates: dict[int, wire.RankUpdate], rows: dict[str, Rows]
    ) -> list[wire.Batch]:
        """Split a report into batches that each cover a few ranks, with the withdrawals first."""
        max_ranks = _RANKS_PER_BATCH_OF_MANY_CALLS if len(rows.get("calls", ())) > _MANY_CALLS else _RANKS_PER_BATCH
        batches, gone = [], len(withdrawn)
        for first in range(0, max(gone + len(places), 1), max_ranks):
            chosen = places[max(first - gone, 0) : max(first + max_ranks - gone, 0)]
            batch = wire.Batch(host=self._host, answers_requests=True)
            for process in withdrawn[first : first + max_ranks]:
                batch.ranks.add(process=process, withdrawn=True)
            if updates:
                batch.ranks.extend(updates[place] for place in chosen if place in updates)
            packed = batch.tables
            packed.SetInParent()
            for name, table in (rows if len(chosen) == len(self._order) else _only(rows, chosen)).items():
                if name in tables.LAYOUTS:
                    setattr(packed, name, table.tobytes())
                elif len(table):
                    packed.declared[name] = table.tobytes()
            batches.append(batch)
        return batches


def _has_shifted(before: tuple[int, int], after: tuple[int, int]) -> bool:
    (mhz_before, reasons_before), (mhz, reasons) = before, after
    return reasons != reasons_before or abs(mhz - mhz_before) > _CLOCK_CHANGE_SHARE * mhz_before


def _add_details(update: wire.RankUpdate, before: Details | None, now: Details, now_ns: int) -> bool:
    """Add a rank's changed identity and memberships to `update`. Return whether any of its details changed."""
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
    return bool(update.ListFields()) or not same_texts or before.losses != now.losses


def _held_back(peers: Rows, quiet: Rows) -> Rows | None:
    """Return a mask of the peer rows to hold back until a standstill, or None if no rank has many peers."""
    ranks = peers["rank"]
    if len(peers) <= MAX_PEERS_SENT_WHILE_ACTIVE or max(np.bincount(ranks).tolist()) <= MAX_PEERS_SENT_WHILE_ACTIVE:
        return None
    members = ranks.astype(np.uint64) << 32 | peers["communicator"]
    _, which, widths = np.unique(members, return_inverse=True, return_counts=True)
    return np.asarray((widths[which] > MAX_PEERS_SENT_WHILE_ACTIVE) & ~quiet[ranks])


def _only(rows: Mapping[str, Rows], places: Sequence[int]) -> dict[str, Rows]:
    """Return the tables cut down to the ranks at these indices, with the `rank` columns renumbered."""
    moves = np.full(len(rows["ranks"]), -1)
    moves[list(places)] = range(len(places))
    chosen = {"ranks": rows["ranks"].compress(moves >= 0)}
    for name in rows.keys() - {"ranks"}:
        ranks = moves[rows[name]["rank"]]
        chosen[name] = rows[name].compress(ranks >= 0)
        chosen[name]["rank"] = ranks[ranks >= 0]
    return chosen
