"""Breaks down a rank's time by kind of operation, for each period: a few seconds of whole optimizer steps."""

from typing import NamedTuple

import numpy as np

from ccld_proto import codes, tables

from ..ring import layout
from ..ring.layout import Rows
from .durations import Timed, growth
from .kinds import Operations, by_kind

# The length of a period. A large job has longer ones, to limit the rows that the analyzer receives.
_SHORTEST_S, _LONGEST_S, _RANKS_PER_S = 2.0, 12.0, 256
# Past either limit, a period ends in the middle of a step. That many operations take 2 MB.
_MAX_HELD, _LONGEST_STEP_NS = 32768, 1800 * 10**9
_OVERLAPS_KEPT = 2 * _MAX_HELD


class Period(NamedTuple):
    row: Rows = np.empty(0, tables.PERIOD)
    totals: Rows = np.empty(0, tables.TOTAL)
    samples: Rows = np.empty(0, tables.SAMPLE)


def period_s(world_size: int) -> float:
    return min(max(world_size / _RANKS_PER_S, _SHORTEST_S), _LONGEST_S)


class Periods:
    def __init__(self) -> None:
        self.latest = Period()  # until it has been sent
        self._on_gpu, self._ended_at, self._overlap_unseen = False, -np.inf, False
        self._reset()

    def _reset(self) -> None:
        # Operations, each array with the share of its records that were not dropped. The very first operation is the
        # last one of the previous period.
        self._held: list[tuple[Operations, float]] = []
        self._overlaps: Rows = np.empty((2, 0), np.uint64)
        self._count, self._between_steps, self._records_overlaps = 0, False, False

    def add(self, records: Rows, timed: Timed, dropped: int) -> None:
        """Add the records from one read of the ring. `dropped` counts the records that were lost just before."""
        if timed.on_gpu != self._on_gpu:
            self._on_gpu = timed.on_gpu
            self._reset()
        self._overlap_unseen = timed.overlap_unseen
        if timed.on_gpu and (timed.records["function"] == codes.FUNCTION_OTHER).any():
            self._reset()  # a CUDA graph's replay, which includes computation
            return
        if not timed.on_gpu and (overlaps := records["kind"] == layout.RECORD_OVERLAP).any():
            new = np.array([records["start_ns"][overlaps], records["end_ns"][overlaps]])
            self._overlaps = np.concatenate([self._overlaps, new], axis=1)[:, -_OVERLAPS_KEPT:]
            self._records_overlaps = True
        if len(timed.records):
            self._held.append((Operations.of(timed.records, timed.own_ns), len(records) / (len(records) + dropped)))
            self._count += len(timed.records)

    def close(self, now: float, world_size: int, *, last_time: bool) -> None:
        """End the current period and put it in `latest`, if it is due."""
        due = last_time or now - self._ended_at >= period_s(world_size) or self._count > _MAX_HELD
        if not (due and self._count > 1):
            return
        pieces, shares = zip(*self._held, strict=True)
        held, lossy = Operations._make(map(np.concatenate, zip(*pieces, strict=True))), min(shares) < 1
        weights = np.repeat(1 / np.array(shares), [len(piece.keys) for piece in pieces]) if lossy else None
        first, end, steps = self._bounds(held, lossy=lossy)
        if end > first:
            self._ended_at = now
            own_weights = None if weights is None else weights[first:end]
            self.latest = self._summed(held.between(first - 1, end), own_weights, steps, world_size)
        kept = max(end - 1, 0)
        rest = Operations._make(column[kept:].copy() for column in held)
        self._held, self._count = [(rest, 1 if weights is None else 1 / weights[kept:].mean())], len(rest.keys)
        if self._records_overlaps:
            self._overlaps = self._overlaps[:, self._overlaps[1] >= rest.start_ns.min()]

    def _bounds(self, held: Operations, *, lossy: bool) -> tuple[int, int, int]:
        """Return the start and end indices of the period's operations in `held`, and its number of steps."""
        # An operation that outlasts its step counts in the step in which it ends.
        steps = np.maximum.accumulate(held.step)
        starts = layout.run_starts(steps)[1:].tolist()
        if starts and not self._between_steps:  # what came before may be a start-up, or part of a step
            self._between_steps = True
            return starts[0], *self._whole_steps(steps, starts, starts[0], lossy)
        if starts and starts[-1] > 1:
            return 1, *self._whole_steps(steps, starts, 1, lossy)
        too_long = len(steps) > _MAX_HELD or int(held.end_ns[-1]) - int(held.end_ns[0]) > _LONGEST_STEP_NS
        if steps[-1] and not too_long:
            return 1, 1, 0
        # Whether the rank computed beside an operation is known only at its next call.
        settled = int(np.maximum.accumulate(held.end_ns).searchsorted(held.start_ns.max(), "right"))
        return 1, len(steps) if too_long else settled, 0

    @staticmethod
    def _whole_steps(steps: Rows, starts: list[int], first: int, lossy: bool) -> tuple[int, int]:
        """Return a period's end index and step count. Steps with no operation count only if records were lost."""
        end = starts[-1]
        return end, int(steps[end] - steps[first]) if lossy else sum(start > first for start in starts)

    def _summed(self, held: Operations, weights: Rows | None, steps: int, world_size: int) -> Period:
        """Return the totals of a period. `held` starts with the last operation of the previous period."""
        own = held.between(1)
        hidden_ns = self._hidden_ns(own) if self._overlaps.shape[1] else None
        # A rank returns from an overlapping call at its start, and from any other call at its end.
        gaps_ns = growth(np.where(held.overlapping, held.start_ns, held.end_ns)[:-1], own.start_ns)
        row = np.zeros(1, tables.PERIOD)
        row["start_ns"], row["end_ns"], row["steps"] = held.end_ns[0], held.end_ns.max(), min(steps, 2**32 - 1)
        row["idle_s"] = (held.idle_ns.max() - held.idle_ns[0]) / 1e9
        if hidden_ns is not None:
            row["hidden_s"] = (hidden_ns.sum() if weights is None else hidden_ns @ weights) / 1e9
        unseen = self._overlap_unseen or (not self._records_overlaps and bool(own.overlapping.any()))
        row["flags"] = tables.STEPPING * bool(own.step[-1]) | tables.OVERLAP_UNSEEN * unseen
        return Period(row, *by_kind(own, weights, hidden_ns, gaps_ns, world_size, on_gpu=self._on_gpu))

    def _hidden_ns(self, own: Operations) -> Rows:
        """Return how much of each operation's own time overlapped with the rank's computation."""
        edges = np.maximum.accumulate(self._overlaps.T.ravel()).astype(np.float64)
        so_far = np.concatenate([[0], np.diff(edges) * (np.arange(len(edges) - 1) % 2 == 0)]).cumsum()
        hidden_ns = np.interp(own.end_ns, edges, so_far) - np.interp(growth(own.own_ns, own.end_ns), edges, so_far)
        return np.asarray(hidden_ns.clip(0, own.own_ns))
