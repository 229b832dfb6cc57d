"""The rings as batches, one a second. A trace names no hosts, so one nameless agent reports every rank."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from ccld_probe.agent.ranks.sampling import TIMINGS_PER_READ, _thin
from ccld_proto.v1 import telemetry_pb2 as wire

from .probe import PIPELINE, TIMING_COLUMNS, Ring
from .reading import RECV, SEND

_SECOND_NS = 10**9
_PACE_COLUMNS = ("clock_ns", "idle_ns", "longest_operation_ns", "longest_gap_ns", "operations")


def batches(job: str, rings: list[Ring]) -> Iterator[wire.Batch]:
    readers = [_Reader(job, ring) for ring in rings]
    for second in range(max(int(ring.step_ends_ns[-1]) for ring in rings) // _SECOND_NS + 1):
        batch = wire.Batch()
        for reader in readers:
            reader.add(batch, (second + 1) * _SECOND_NS)
        yield batch


class _Reader:
    """It never tells of a standstill: every operation of a trace ended, however long its step."""

    def __init__(self, job, ring):
        self._job, self._ring = job, ring
        self._ends_ns = ring.records["clock_ns"].copy()
        self._read = self._steps = 0
        self._timed, self._completed, self._exchanges = Counter(), Counter(), Counter()

    def add(self, batch, now_ns):
        ring, read = self._ring, int(np.searchsorted(self._ends_ns, now_ns))
        records, self._read = ring.records[self._read : read], read
        update = batch.ranks.add(process=ring.rank + 1, liveness=wire.LIVENESS_ALIVE, progress=read, operations=read)
        update.reading.end, update.joins = read, len(ring.memberships)
        if now_ns == _SECOND_NS:
            update.identity.CopyFrom(wire.Identity(job=self._job, name=self._job, launch="replay", rank=ring.rank))
            update.memberships.extend(ring.memberships)
        self._add_steps(update, now_ns)
        if len(records):
            exchanged = records["communicator"] == PIPELINE
            self._add_peers(update, records[exchanged])
            self._add_positions(batch, records)
            for row in _thin(records[~exchanged], "sequence", TIMINGS_PER_READ)[TIMING_COLUMNS].tolist():
                _add_row(batch.timings, len(batch.ranks) - 1, *row)

    def _add_steps(self, update, now_ns):
        update.steps = int(np.searchsorted(self._ring.step_ends_ns, now_ns))
        if update.steps > self._steps:
            totals = dict(zip(_PACE_COLUMNS, self._ring.paces[update.steps - 1].tolist(), strict=True))
            update.pace.CopyFrom(
                wire.Pace(reader=1, steps=update.steps - 1, overlapping=totals["operations"], **totals)
            )
        self._steps = update.steps

    def _add_peers(self, update, records):
        self._exchanges.update(records[["peer", "function"]].tolist())
        for peer in set(records["peer"].tolist()) - {-1}:
            told = update.peers.add(communicator=PIPELINE, peer=peer)
            told.sends = told.sends_started = self._exchanges[peer, SEND]
            told.receives = told.receives_started = self._exchanges[peer, RECV]

    def _add_positions(self, batch, records):
        for number, sequence in records[["communicator", "sequence"]].tolist():
            self._timed[number] += 1
            self._completed[number] = max(self._completed[number], sequence)
        for number in set(records["communicator"].tolist()):
            stages = [self._completed[number]] * 5  # called, settled, submitted, started and completed
            _add_row(batch.positions, len(batch.ranks) - 1, number, 0, *stages, self._timed[number], 0)


def _add_row(columns, *values):
    for column, value in zip(columns.DESCRIPTOR.fields, values, strict=True):
        getattr(columns, column.name).append(value)
