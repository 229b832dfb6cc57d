"""Where a rank's time went, in periods of whole optimizer steps. They take in every operation, by kind."""

from typing import NamedTuple

import numpy as np

from ccld_proto.v1 import _tables as tables

from . import _kinds
from . import _ring_format as layout
from ._durations import Predecessors, durations_ns, growth, on_main_clock
from ._ring_format import Rows

# A period is due this often, and less often in a large job, so that the analyzer has few more rows from it.
_SHORTEST_S, _LONGEST_S, _RANKS_A_SECOND = 2.0, 12.0, 256
# Past either, a period ends within its step. The first is 3 MB of records.
_MOST_HELD, _LONGEST_STEP_NS = 32768, 120 * 10**9
_OVERLAPS_KEPT = 2 * _MOST_HELD


class Period(NamedTuple):
    row: Rows = np.empty(0, tables.PERIOD)
    totals: Rows = np.empty(0, tables.TOTAL)
    samples: Rows = np.empty(0, tables.SAMPLE)


def period_s(world_size: int) -> float:
    return min(max(world_size / _RANKS_A_SECOND, _SHORTEST_S), _LONGEST_S)


class Periods:
    def __init__(self) -> None:
        self.latest = Period()  # until it has been sent
        self._on_gpu, self._ended_at = False, -np.inf
        self._start_afresh()

    def _start_afresh(self) -> None:
        # The first of the operations is the last of the period before. Each piece has the share of it that was read.
        self._held: list[tuple[Rows, float]] = []
        self._overlaps: Rows = np.empty((2, 0), np.uint64)
        self._predecessors = Predecessors()
        self._count, self._between_steps, self._notes_overlaps = 0, False, False

    def add(self, records: Rows, timed: Rows, communicators: Rows, dropped: int) -> None:
        """`timed` are among `records`, just before which so many were dropped."""
        on_gpu, timed = on_main_clock(timed, communicators)
        if on_gpu != self._on_gpu:
            self._on_gpu = on_gpu
            self._start_afresh()
        if not on_gpu and (noted := records["kind"] == layout.RECORD_OVERLAP).any():
            new = np.array([records["start_ns"][noted], records["end_ns"][noted]])
            self._overlaps = np.concatenate([self._overlaps, new], axis=1)[:, -_OVERLAPS_KEPT:]
            self._notes_overlaps = True
        if len(timed):
            self._held.append((timed, len(records) / (len(records) + dropped)))
            self._count += len(timed)

    def close(self, now: float, world_size: int, *, last_time: bool) -> None:
        """Ends a period, if one is due."""
        due = last_time or now - self._ended_at >= period_s(world_size) or self._count > _MOST_HELD
        if not (due and self._count > 1):
            return
        pieces, shares = zip(*self._held, strict=True)
        held, weights = layout.joined(*pieces), np.repeat(1 / np.array(shares), list(map(len, pieces)))
        first, end, steps = self._bounds(held, lossy=min(shares) < 1)
        if end > first:
            self._ended_at = now
            self.latest = self._summed(held[first - 1 : end], weights[first:end], steps, world_size)
        kept = max(end - 1, 0)
        rest = layout.joined(held[kept:])
        self._held, self._count = [(rest, 1 / weights[kept:].mean())], len(rest)
        self._overlaps = self._overlaps[:, self._overlaps[1] >= rest["start_ns"].min()]

    def _bounds(self, held: Rows, *, lossy: bool) -> tuple[int, int, int]:
        """The first of the period's operations, the end of them, and the steps that they make."""
        # An operation that outlasts its step counts in the step in which it ends.
        steps = np.maximum.accumulate(held["step"])
        starts = layout.run_starts(steps)[1:].tolist()
        if starts and not self._between_steps:  # what came before may be a start-up, or part of a step
            self._between_steps = True
            return starts[0], *self._whole_steps(steps, starts, starts[0], lossy)
        if starts and starts[-1] > 1:
            return 1, *self._whole_steps(steps, starts, 1, lossy)
        too_long = len(held) > _MOST_HELD or int(held["end_ns"][-1]) - int(held["end_ns"][0]) > _LONGEST_STEP_NS
        if steps[-1] and not too_long:
            return 1, 1, 0
        # Whether the rank computed beside an operation is known only at its next call.
        settled = int(np.maximum.accumulate(held["end_ns"]).searchsorted(held["start_ns"].max(), "right"))
        return 1, len(held) if too_long else settled, 0

    @staticmethod
    def _whole_steps(steps: Rows, starts: list[int], first: int, lossy: bool) -> tuple[int, int]:
        """Optimizers that step with no operation between them make one step, unless records were dropped."""
        end = starts[-1]
        return end, int(steps[end] - steps[first]) if lossy else sum(start > first for start in starts)

    def _summed(self, held: Rows, weights: Rows, steps: int, world_size: int) -> Period:
        """`held` begins with the operation before the period."""
        own, flags = held[1:], held["flags"][1:]
        ended_ns, was_busy_ns = self._predecessors.of(own["communicator"], own["end_ns"], own["busy_ns"])
        # A deferred operation keeps its communicator busy only while it is waited for; any other does throughout.
        own_ns = np.minimum(durations_ns(own, ended_ns), growth(was_busy_ns, own["busy_ns"]))
        hidden_ns = self._overlapped_ns(own["end_ns"] - np.minimum(own_ns, own["end_ns"]), own["end_ns"])
        # A rank goes on from an overlapping call at once, and from any other at its end.
        overlapping = held["flags"] & layout.OVERLAPPING != 0
        freed_ns = np.where(overlapping, held["start_ns"], held["end_ns"])[:-1]
        operations = _kinds.Operations(
            own, weights, own_ns / 1e9, (own_ns - hidden_ns) / 1e9, growth(freed_ns, own["start_ns"]) / 1e9
        )
        row, idle_ns = np.zeros(1, tables.PERIOD), held["idle_ns"]
        row["start_ns"], row["end_ns"], row["steps"] = held["end_ns"][0], held["end_ns"].max(), min(steps, 2**32 - 1)
        row["idle_s"], row["hidden_s"] = (idle_ns.max() - idle_ns[0]) / 1e9, hidden_ns @ weights / 1e9
        unseen = self._on_gpu or (not self._notes_overlaps and bool((flags & layout.OVERLAPPING).any()))
        row["flags"] = tables.STEPPING * bool(own["step"][-1]) | tables.OVERLAP_UNSEEN * unseen
        return Period(row, *_kinds.by_kind(operations, world_size, on_gpu=self._on_gpu))

    def _overlapped_ns(self, starts_ns: Rows, ends_ns: Rows) -> Rows:
        """For how much of each of these times the rank computed on."""
        if not self._overlaps.shape[1]:
            return np.zeros(len(starts_ns), np.uint64)
        edges = np.maximum.accumulate(self._overlaps.T.ravel()).astype(np.float64)
        so_far = np.concatenate([[0], np.diff(edges) * (np.arange(len(edges) - 1) % 2 == 0)]).cumsum()
        hidden_ns = np.interp(ends_ns, edges, so_far) - np.interp(starts_ns, edges, so_far)
        return np.asarray(np.minimum(hidden_ns.clip(0, 2.0**63).astype(np.uint64), ends_ns - starts_ns))
