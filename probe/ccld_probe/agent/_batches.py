"""Turns ranks into batches, remembering what one stream has already been told."""

import math
import os
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ccld_proto.v1 import telemetry_pb2 as wire

from . import _ring_format as layout
from ._rank import Rank

# With every table of every ring full, a batch is still under the analyzer's limit on a message.
_RANKS_PER_BATCH = 16
# More peers than this in one communicator is an all-to-all, whose counts are of use only once it has stopped.
_PEERS_SENT_ON_THE_MOVE = 8
_HARDWARE_EVERY_S = 10.0
# Clocks change all the time, but a large change may explain a slow rank, and so may NVML's reasons for one: the power
# brake, heat by hardware or software, any other slowdown by hardware, and clocks that someone has set.
_CLOCKS_EVERY_S = 2.0
_CLOCK_CHANGE_SHARE = 0.1
_SLOWING_REASONS = 0x80 | 0x40 | 0x20 | 0x8 | 0x2
_PEER_COUNTS = ("sends", "receives", "sends_started", "receives_started")
_POSITION = ["flags", "calls", "settled_call", "submitted", "started", "completed", "timed", "untimed"]


@dataclass
class _Told:
    identity: tuple[int, wire.Gpu | None] | None = None
    names: dict[int, bytes] = field(default_factory=dict)
    positions: dict[int, tuple[int, ...]] = field(default_factory=dict)
    calls: dict[int, tuple[int, int]] = field(default_factory=dict)
    peers: dict[tuple[int, int], tuple[int, ...]] = field(default_factory=dict)
    pace: tuple[int, int] | None = None
    link_flows: Sequence[wire.Flow] = ()
    tcp_flows: Sequence[wire.Flow] = ()
    standstill: int | None = None
    dead: bool = False


class Encoder:
    """One for each stream, since a new stream may lead to an analyzer that knows nothing."""

    def __init__(self, host: str) -> None:
        self._host = host
        self._told: dict[int, _Told] = {}
        self._health: object = None
        self._health_at = -math.inf
        self._clocks: list[tuple[int, int]] = []

    def batches(self, ranks: Sequence[Rank], gpus: Mapping[int, wire.Gpu]) -> Iterator[wire.Batch]:
        """At least one, so that the analyzer hears from an idle node."""
        present = {rank.process: rank for rank in ranks if rank.identity is not None}
        batch = wire.Batch(host=self._host, answers_requests=True)
        for process in self._told.keys() - present.keys():
            # Its ring was removed, or the process has joined another world.
            if not self._told.pop(process).dead:
                batch.ranks.add(process=process, withdrawn=True)
        for process, rank in sorted(present.items(), key=lambda item: int(item[1].header["opened_ns"])):
            told = self._told.setdefault(process, _Told())
            if told.dead:
                continue
            if len(batch.ranks) >= _RANKS_PER_BATCH:
                yield batch
                batch = wire.Batch(host=self._host, answers_requests=True)
            _add_rank(batch, rank, told, gpus.get(rank.pid))
        yield batch

    def add_hardware(self, batches: Sequence[wire.Batch], hardware: wire.Hardware, now: float) -> None:
        """The analyzer keeps a host's health only while it knows of ranks there."""
        health = (
            [(gpu.gpu, bool(gpu.unresponsive_ns), [(e.kind, e.value) for e in gpu.events]) for gpu in hardware.gpus],
            [(port.name, port.state, dict(port.errors)) for port in hardware.ports],
            list(hardware.collectors),
        )
        newcomers = any(update.HasField("identity") for batch in batches for update in batch.ranks)
        clocks = [(gpu.sm_mhz, gpu.throttle_reasons & _SLOWING_REASONS) for gpu in hardware.gpus]
        every_s = _CLOCKS_EVERY_S if any(map(_has_shifted, self._clocks, clocks)) else _HARDWARE_EVERY_S
        if newcomers or health != self._health or now - self._health_at >= every_s:
            self._health, self._clocks, self._health_at = health, clocks, now
            batches[-1].hardware.CopyFrom(hardware)


def _has_shifted(before: tuple[int, int], after: tuple[int, int]) -> bool:
    (mhz_before, reasons_before), (mhz, reasons) = before, after
    return reasons != reasons_before or abs(mhz - mhz_before) > _CLOCK_CHANGE_SHARE * mhz_before


def _add_rank(batch: wire.Batch, rank: Rank, told: _Told, gpu: wire.Gpu | None) -> None:
    index, header = len(batch.ranks), rank.header
    update = batch.ranks.add(
        process=rank.process,
        liveness=rank.liveness,
        liveness_ns=int((rank.read_at - rank.liveness_at) * 1e9),
        progress=rank.progress,
        quiet_ns=int((rank.read_at - rank.moved_at) * 1e9),
        reading=wire.Reading(first=rank.ring.first_record, end=rank.ring.next_record, dropped=rank.ring.dropped),
        joining=bool(header["joining"]),
        calling=bool(header["calling"]),
        incomplete=bool(header["communicators_lost"]),
        ending=int(header["ending"]) if header["ending"] in wire.Ending.values() else wire.ENDING_UNSPECIFIED,
        exception=layout.text(header["exception"]),
        joining_with=rank.joining_with(),
        finished=bool(header["departure"] == layout.DEPARTURE_ORDERLY),
        let_down=bool(header["departure"] == layout.DEPARTURE_LET_DOWN),
        **{name: int(header[name]) for name in ("operations", "steps", "collections", "collection_ns", "joins")},
    )
    if rank.dead and rank.exit is not None and (status := rank.exit.status) is not None:
        if os.WIFSIGNALED(status):
            update.signal = os.WTERMSIG(status)
        else:
            update.exit_code = os.WEXITSTATUS(status)
    if rank.identity is not None and told.identity != (rank.pid, gpu):
        told.identity = rank.pid, gpu
        update.identity.CopyFrom(rank.identity)
        update.identity.MergeFrom(wire.Identity(pid=rank.pid, age_ns=rank.age_ns(), gpu=gpu))
    _add_memberships(update, rank, told)
    moved = []
    for row in layout.tuples(rank.communicators, "number", *_POSITION):
        if told.positions.get(row[0]) != row:
            told.positions[row[0]] = row
            moved.append(row)
    for columns, rows in ((batch.positions, moved), (batch.timings, rank.timings), (batch.marks, rank.marks)):
        _add_rows(columns, index, rows)
        rows.clear()
    _add_peers(update, rank, told)
    _add_vitals(update, rank, told)
    if rank.at_rest and (told.standstill != rank.progress or rank.dead):
        told.standstill = rank.progress
        _add_standstill(update.standstill, rank, told)
    told.dead = rank.dead


def _add_rows(columns: Any, index: int, rows: Collection[tuple[int, ...]]) -> None:
    if rows:
        for column, values in zip(
            columns.DESCRIPTOR.fields, [[index] * len(rows), *zip(*rows, strict=True)], strict=True
        ):
            getattr(columns, column.name).extend(values)


def _add_memberships(update: wire.RankUpdate, rank: Rank, told: _Told) -> None:
    rows = layout.tuples(rank.communicators, "number", "id", "rank", "size", "clock", "name")
    for number in told.names.keys() - {row[0] for row in rows}:
        update.forgotten.append(number)
        for table in (told.names, told.positions, told.calls):
            table.pop(number, None)
    for number, shared_id, local_rank, size, clock, name in rows:
        if told.names.get(number) != name:
            told.names[number] = name
            update.memberships.add(
                number=number,
                id=shared_id,
                local_rank=local_rank,
                size=size,
                name=layout.text(name),
                gpu_clock=bool(clock),
            )


def _add_peers(update: wire.RankUpdate, rank: Rank, told: _Told) -> None:
    rows = [row for row in rank.peers.tolist() if row[1] in told.names]
    widths = Counter(row[1] for row in rows)
    earlier, told.peers = told.peers, {}
    for peer, number, *counts in rows:
        known = earlier.get((number, peer), ())
        if known != tuple(counts) and (rank.at_rest or not known or widths[number] <= _PEERS_SENT_ON_THE_MOVE):
            known = tuple(counts)
            update.peers.add(communicator=number, peer=peer, **dict(zip(_PEER_COUNTS, counts, strict=True)))
        told.peers[number, peer] = known


def _add_vitals(update: wire.RankUpdate, rank: Rank, told: _Told) -> None:
    update.pinned_cores = rank.pinned_cores
    if rank.run_queue_ns is not None:
        update.run_queue_ns = rank.run_queue_ns
    pace = rank.pace.totals
    if pace.steps and told.pace != (pace.reader, pace.steps):
        told.pace = pace.reader, pace.steps
        update.pace.CopyFrom(pace)
    for flows, sent in ((rank.link_flows, told.link_flows), (rank.tcp_flows, told.tcp_flows)):
        if flows is not sent:
            update.flows.extend(flows)
    told.link_flows, told.tcp_flows = rank.link_flows, rank.tcp_flows


def _add_standstill(standstill: wire.Standstill, rank: Rank, told: _Told) -> None:
    standstill.SetInParent()
    standstill.unconfirmed = rank.unconfirmed()
    standstill.pending.extend(rank.pending())
    for number, calls, settled in rank.communicators[["number", "calls", "settled_call"]].tolist():
        if told.calls.get(number, (0, 0)) != (calls, settled):
            told.calls[number] = calls, settled
            standstill.calls.extend(rank.last_calls(number, calls, settled))
