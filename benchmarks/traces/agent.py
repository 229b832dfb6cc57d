"""The rings as batches, one a second. A trace names no hosts, so one nameless agent reports every rank."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from ccld_probe.agent.ranks.sampling import TIMINGS_PER_READ, _thin
from ccld_proto.codes import RECV, SEND
from ccld_proto.v1 import telemetry_pb2 as wire
from support.batches import BatchBuilder

from .probe import PIPELINE, TIMING_COLUMNS, Ring

_SECOND_NS = 10**9
_PACE_COLUMNS = ("clock_ns", "idle_ns", "longest_operation_ns", "longest_gap_ns", "operations")


def batches(job: str, rings: list[Ring]) -> Iterator[wire.Batch]:
    readers = [_Reader(job, ring) for ring in rings]
    for second in range(max(int(ring.step_ends_ns[-1]) for ring in rings) // _SECOND_NS + 1):
        batch = BatchBuilder()
        for reader in readers:
            reader.add(batch, (second + 1) * _SECOND_NS)
        yield batch.build()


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
        steps = int(np.searchsorted(ring.step_ends_ns, now_ns))
        counts = {"progress": read, "operations": read, "end": read, "joins": len(ring.memberships), "steps": steps}
        update = batch.add_rank(process=ring.rank + 1, liveness=wire.LIVENESS_ALIVE, **counts)
        if now_ns == _SECOND_NS:
            update.identity.CopyFrom(wire.Identity(job=self._job, name=self._job, launch="replay", rank=ring.rank))
            update.memberships.extend(ring.memberships)
        if steps > self._steps:
            totals = dict(zip(_PACE_COLUMNS, ring.paces[steps - 1].tolist(), strict=True))
            batch.add_row("paces", reader=1, steps=steps - 1, overlapping=totals["operations"], **totals)
        self._steps = steps
        if len(records):
            exchanged = records["communicator"] == PIPELINE
            self._add_peers(batch, records[exchanged])
            self._add_positions(batch, records)
            for row in _thin(records[~exchanged], "sequence", TIMINGS_PER_READ)[TIMING_COLUMNS].tolist():
                batch.add_row("timings", **dict(zip(TIMING_COLUMNS, row, strict=True)))

    def _add_peers(self, batch, records):
        self._exchanges.update(records[["peer", "function"]].tolist())
        for peer in set(records["peer"].tolist()) - {-1}:
            sends = dict.fromkeys(("sends", "sends_started"), self._exchanges[peer, SEND])
            receives = dict.fromkeys(("receives", "receives_started"), self._exchanges[peer, RECV])
            batch.add_row("peers", communicator=PIPELINE, peer=peer, **sends, **receives)

    def _add_positions(self, batch, records):
        for number, sequence in records[["communicator", "sequence"]].tolist():
            self._timed[number] += 1
            self._completed[number] = max(self._completed[number], sequence)
        for number in set(records["communicator"].tolist()):
            stages = ("calls", "settled_call", "submitted", "started", "completed")
            reached = dict.fromkeys(stages, self._completed[number])
            batch.add_row("positions", communicator=number, timed=self._timed[number], **reached)
