"""Running totals over a rank's completed optimizer steps. They count every operation, unlike the sampled timings."""

import secrets

import numpy as np

from ccld_proto import codes, tables

from ..ring import layout
from ..ring.layout import Rows
from .durations import Timed, growth

# The values of a step, or of one operation in it. The first four combine by max, and the rest by sum.
_PARTS = ("step", "end_ns", "longest_operation_ns", "longest_gap_ns", "idle_ns", "operations", "overlapping")
_STEP, _END, _FIRST_TOTALLED, _FIRST_SUMMED = 0, 1, 2, 4


class Pace:
    def __init__(self) -> None:
        self._reset(on_gpu=False)

    def add(self, timed: Timed, *, after_loss: bool) -> None:
        """Add one read's operations. `after_loss` says that records were dropped just before them."""
        on_gpu, records, own_ns, overlap_unseen = timed
        if on_gpu != self._on_gpu:
            self._reset(on_gpu=on_gpu)
        elif after_loss:
            self._forget_current_step()
        if len(records):
            self._count(self._by_step(self._parts(records, own_ns, overlap_unseen)))

    def _reset(self, *, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        # A row of PACE, by column. A new `reader` tells the analyzer that the totals have started again.
        self.totals = dict.fromkeys(tables.PACE.names or (), 0) | {"reader": secrets.randbits(64)}
        self._forget_current_step()

    def _forget_current_step(self) -> None:
        self._idle_ns = np.zeros(1, np.uint64)
        # The current step, and the end of the previous one. Each is empty while it is unknown.
        self._open: Rows = np.empty((len(_PARTS), 0), np.uint64)
        self._began_ns: Rows = np.empty(0, np.uint64)

    def _parts(self, records: Rows, own_ns: Rows, overlap_unseen: bool) -> Rows:
        """Return a matrix with a row for each of _PARTS, and columns for the current step and each new operation."""
        idle_ns = np.maximum.accumulate(np.concatenate([self._idle_ns, records["idle_ns"]]))
        self._idle_ns, gaps_ns = idle_ns[-1:].copy(), idle_ns[1:] - idle_ns[:-1]
        overlapping = overlap_unseen or records["flags"] & (codes.ASYNC | codes.OVERLAPPING) != 0
        opened = self._open.shape[1]
        parts = np.empty((len(_PARTS), opened + len(records)), np.uint64)
        parts[:, :opened] = self._open
        for row, part in enumerate((records["step"], records["end_ns"], own_ns, gaps_ns, gaps_ns, 1, overlapping)):
            parts[row, opened:] = part
        return parts

    def _by_step(self, parts: Rows) -> Rows:
        """Combine the columns by step. Return the completed steps, and keep the last one as the current step."""
        # An operation that outlasts its step counts in the step in which it ends.
        firsts = layout.run_starts(np.maximum.accumulate(parts[_STEP]))
        largest = np.maximum.reduceat(parts[:_FIRST_SUMMED], firsts, axis=1)
        steps = np.concatenate([largest, np.add.reduceat(parts[_FIRST_SUMMED:], firsts, axis=1)])
        self._open = steps[:, -1:].copy()
        return steps[:, :-1]

    def _count(self, steps: Rows) -> None:
        ends_ns = np.concatenate([self._began_ns, steps[_END]])
        self._began_ns = ends_ns[-1:]
        lengths_ns = growth(ends_ns[:-1], ends_ns[1:])
        # The first step that is seen has no known beginning.
        sums = steps[_FIRST_TOTALLED:, steps.shape[1] - len(lengths_ns) :].sum(axis=1).tolist()
        added = dict(zip(_PARTS[_FIRST_TOTALLED:], sums, strict=True))
        for name, amount in (added | {"clock_ns": int(lengths_ns.sum()), "steps": len(lengths_ns)}).items():
            self.totals[name] = (self.totals[name] + amount) % 2**64
