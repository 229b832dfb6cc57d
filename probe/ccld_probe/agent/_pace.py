"""Totals over a rank's whole optimizer steps. They take in every record, where timings are only samples."""

import secrets

import numpy as np

from ccld_proto.v1 import telemetry_pb2 as wire

from . import _ring_format as layout
from ._durations import Predecessors, durations_ns, growth, timed
from ._ring_format import Rows

# What is known of a step, or of one operation in it, and how two such parts combine.
_PARTS = {
    "step": np.maximum,
    "end_ns": np.maximum,
    "idle_ns": np.add,
    "longest_operation_ns": np.maximum,
    "longest_gap_ns": np.maximum,
    "operations": np.add,
    "overlapping": np.add,
}
_TOTALLED = list(_PARTS)[2:]


class Pace:
    def __init__(self) -> None:
        self._start_afresh(on_gpu=False)

    def add(self, records: Rows, communicators: Rows, *, after_loss: bool) -> None:
        """`after_loss`: records were dropped just before these."""
        by_gpu = communicators["clock"] != 0
        on_gpu = bool(communicators["timed"][by_gpu].any())
        if on_gpu != self._on_gpu:
            self._start_afresh(on_gpu=on_gpu)
        elif after_loss:
            self._lose_track()
        records = records.compress(timed(records) & layout.belong(records, communicators["number"][by_gpu == on_gpu]))
        if len(records):
            self._count(self._by_step(self._parts(records)))

    def _start_afresh(self, *, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self.totals = wire.Pace(reader=secrets.randbits(64))
        self._lose_track()

    def _lose_track(self) -> None:
        self._predecessors = Predecessors()
        self._idle_ns = np.zeros(1, np.uint64)
        # The step under way, and the end of the one before it. Each holds one value, or none while that is unknown.
        self._open: dict[str, Rows] = {name: np.empty(0, np.uint64) for name in _PARTS}
        self._began_ns: Rows = np.empty(0, np.uint64)

    def _parts(self, records: Rows) -> dict[str, Rows]:
        ended_ns, was_busy_ns = self._predecessors.of(records["communicator"], records["end_ns"], records["busy_ns"])
        idle_ns = np.maximum.accumulate(np.concatenate([self._idle_ns, records["idle_ns"]]))
        self._idle_ns, gaps_ns = idle_ns[-1:].copy(), idle_ns[1:] - idle_ns[:-1]
        # A deferred operation keeps its communicator busy only while it is waited for; any other does throughout.
        busy_ns = growth(was_busy_ns, records["busy_ns"])
        return {
            "step": records["step"],
            "end_ns": records["end_ns"],
            "idle_ns": gaps_ns,
            "longest_operation_ns": np.minimum(durations_ns(records, ended_ns), busy_ns),
            "longest_gap_ns": gaps_ns,
            "operations": np.ones(len(records), np.uint64),
            "overlapping": (records["flags"] & (layout.ASYNC | layout.OVERLAPPING) != 0) | self._on_gpu,
        }

    def _by_step(self, parts: dict[str, Rows]) -> dict[str, Rows]:
        """The steps that these operations make whole."""
        parts = {name: np.concatenate([self._open[name], column]) for name, column in parts.items()}
        # An operation that outlasts its step counts in the step in which it ends.
        reached = np.maximum.accumulate(parts["step"])
        firsts = np.concatenate([[0], (reached[1:] != reached[:-1]).nonzero()[0] + 1])
        steps = {name: combine.reduceat(parts[name], firsts) for name, combine in _PARTS.items()}
        self._open = {name: column[-1:] for name, column in steps.items()}
        return {name: column[:-1] for name, column in steps.items()}

    def _count(self, steps: dict[str, Rows]) -> None:
        ends_ns = np.concatenate([self._began_ns, steps["end_ns"]])
        self._began_ns = ends_ns[-1:]
        lengths_ns = growth(ends_ns[:-1], ends_ns[1:])
        # The first step that is seen has no known beginning.
        columns = {name: steps[name][len(steps[name]) - len(lengths_ns) :] for name in _TOTALLED}
        for name, column in (columns | {"clock_ns": lengths_ns, "steps": np.ones_like(lengths_ns)}).items():
            setattr(self.totals, name, (getattr(self.totals, name) + int(column.sum())) % 2**64)
