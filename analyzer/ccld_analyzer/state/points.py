"""Matches members' reports of the same operation, by its number. A "point" is an operation that all have reported."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .columns import Column, distinct, marked, run_starts, spans

# A row's key has its communicator in the high bits, and its distance past the last point in the low bits.
_AHEAD_BITS = 40
# A large communicator keeps fewer rows for each member, but never fewer than one report holds.
_MAX_ROWS, _MIN_ROWS_FOR_MEMBER = 1 << 16, 32


class Points(NamedTuple):
    """Points of communicators of one size, sorted by communicator and then by number."""

    communicators: Column
    numbers: Column
    values: Column  # by field, local rank and point


class _Rows(NamedTuple):
    communicators: Column
    local_ranks: Column
    numbers: Column
    values: Column  # by field and row

    def take(self, places: Column) -> "_Rows":
        return _Rows._make(part.take(places, axis=-1) for part in self)


class IncompletePoints:
    """Reported rows that still lack the matching row of some other member.

    At most about `max_rows` are kept for each member. The oldest are dropped first or, with `keep_round`, those whose
    numbers are divisible by the smallest power of two.
    """

    def __init__(self, max_rows: int, *, keep_round: bool = False) -> None:
        self._max_rows, self._keep_round = max_rows, keep_round
        self._waiting: list[_Rows] = []
        self._new: list[_Rows] = []

    def add(self, communicators: Column, local_ranks: Column, numbers: Column, values: Column) -> None:
        if len(numbers):
            self._new.append(_Rows(communicators, local_ranks, numbers, values))

    def forget(self, communicators: Column) -> None:
        for parts in (self._waiting, self._new):
            parts[:] = [rows.take(np.flatnonzero(~np.isin(rows.communicators, communicators))) for rows in parts]

    def complete(self, last: Column, sizes: Column, present: Column) -> Iterator[Points]:
        """Yield the points that the new rows complete, and advance `last` to them.

        For each communicator, `last` has the number of its last point, and `present` its count of known members.
        """
        if not self._new:
            return
        parts, self._waiting, self._new = self._waiting + self._new, [], []
        if len(parts) > 1:
            parts = [_Rows._make(np.concatenate(field, axis=-1) for field in zip(*parts, strict=True))]
        rows = parts.pop()
        ahead = rows.numbers - last[rows.communicators]
        keys = rows.communicators.astype(np.int64) << _AHEAD_BITS | ahead
        keys[(ahead <= 0) | (ahead >= 1 << _AHEAD_BITS)] = -1
        order = keys.argsort()
        keys = keys[order]
        useless = keys.searchsorted(0)
        order, starts = order[useless:], np.flatnonzero(run_starts(keys[useless:]))
        counts = np.diff(starts, append=len(order))
        communicators, numbers = rows.communicators[order[starts]], rows.numbers[order[starts]]
        enough = np.where(counts >= sizes[communicators], sizes[communicators], 0)
        for size in distinct(enough[enough > 0]).tolist():
            runs = np.flatnonzero(enough == size)
            table = _by_member(rows, order[spans(starts[runs], counts[runs])], counts[runs], size)
            whole = table.min(axis=0) >= 0  # a member may have reported twice
            if not whole.all():
                runs, table = runs[whole], table[:, whole]
            if len(runs):
                last[communicators[runs]] = numbers[runs]
                yield Points(communicators[runs], numbers[runs], rows.values.take(table, axis=1))
        runs = np.flatnonzero(numbers > last[communicators])
        if len(runs):
            limits = present * (_MAX_ROWS // np.maximum(present, 1)).clip(_MIN_ROWS_FOR_MEMBER, self._max_rows)
            runs = self._within(limits, runs, communicators[runs], numbers[runs], counts[runs])
            self._waiting = [rows.take(order[spans(starts[runs], counts[runs])])]

    def _within(self, limits: Column, runs: Column, communicators: Column, numbers: Column, counts: Column) -> Column:
        """Return which incomplete operations (`runs`) to keep, so that no communicator exceeds its limit of rows."""
        totals = np.bincount(communicators, counts, len(limits))
        if not (totals > limits).any():
            return runs
        # Members sample by powers of two, so a member that lags is sure to report the round numbers.
        order = np.lexsort((numbers, numbers & -numbers if self._keep_round else numbers, communicators))
        later = totals.cumsum()[communicators[order]] - counts[order].cumsum() + counts[order]
        return np.asarray(runs[marked(order[later <= limits[communicators[order]]], len(runs))])


def _by_member(rows: _Rows, places: Column, counts: Column, size: int) -> Column:
    """Return the index of each member's latest row for each operation, or -1 if the member did not report it."""
    table = np.full(size * len(counts), -1)
    cells = rows.local_ranks[places].astype(np.intp) * len(counts) + np.repeat(np.arange(len(counts)), counts)
    np.maximum.at(table, cells, places)
    return table.reshape(size, -1)


def growth(values: Column, firsts: Column, before: Column) -> Column:
    """Return each point's difference from the one before it, along the last axis.

    `firsts` has the index of each communicator's first point, and `before` the values that precede it.
    """
    grown = np.empty_like(values)
    np.subtract(values[..., 1:], values[..., :-1], out=grown[..., 1:])
    grown[..., firsts] = values[..., firsts] - before
    return grown
