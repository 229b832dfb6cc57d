"""Lines up members' rows by their number in a communicator. A point is a number that every member has reported."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .columns import Column, distinct, marked, run_starts, spans

# A row's key is its communicator, and below that how far it lies beyond the communicator's last point.
_AHEAD_BITS = 40
# A large communicator waits for fewer rows from each member, but never for fewer than one report has.
_MOST_ROWS, _FEWEST_AWAITED = 1 << 16, 32


class Points(NamedTuple):
    """Of communicators of one size, in the order of the communicators and then of the numbers."""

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
    """Rows for which some member has yet to report. Past `most` of a member, the oldest go, or the least round."""

    def __init__(self, most: int, *, keep_round: bool = False) -> None:
        self._most, self._keep_round = most, keep_round
        self._waiting: list[_Rows] = []
        self._new: list[_Rows] = []

    def add(self, communicators: Column, local_ranks: Column, numbers: Column, values: Column) -> None:
        if len(numbers):
            self._new.append(_Rows(communicators, local_ranks, numbers, values))

    def forget(self, communicators: Column) -> None:
        for parts in (self._waiting, self._new):
            parts[:] = [rows.take(np.flatnonzero(~np.isin(rows.communicators, communicators))) for rows in parts]

    def complete(self, last: Column, sizes: Column, present: Column) -> Iterator[Points]:
        """By communicator: the number of its last point, which this moves on, its size, and its known members."""
        if not self._new:
            return
        parts, self._waiting, self._new = self._waiting + self._new, [], []
        rows = (
            parts.pop()
            if len(parts) == 1
            else _Rows._make(np.concatenate(p, axis=-1) for p in zip(*parts, strict=True))
        )
        del parts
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
            most = present * np.minimum(np.maximum(_MOST_ROWS // np.maximum(present, 1), _FEWEST_AWAITED), self._most)
            runs = self._within(most, runs, communicators[runs], numbers[runs], counts[runs])
            self._waiting = [rows.take(order[spans(starts[runs], counts[runs])])]

    def _within(self, most: Column, runs: Column, communicators: Column, numbers: Column, counts: Column) -> Column:
        totals = np.bincount(communicators, counts, len(most))
        if not (totals > most).any():
            return runs
        # Members sample by powers of two, so one that lags will report the round numbers too.
        order = np.lexsort((numbers, numbers & -numbers if self._keep_round else numbers, communicators))
        later = totals.cumsum()[communicators[order]] - counts[order].cumsum() + counts[order]
        return np.asarray(runs[marked(order[later <= most[communicators[order]]], len(runs))])


def _by_member(rows: _Rows, places: Column, counts: Column, size: int) -> Column:
    """The place of each member's latest row in each run, or -1."""
    table = np.full(size * len(counts), -1)
    cells = rows.local_ranks[places].astype(np.intp) * len(counts) + np.repeat(np.arange(len(counts)), counts)
    np.maximum.at(table, cells, places)
    return table.reshape(size, -1)


def growth(values: Column, firsts: Column, before: Column) -> Column:
    """From each point's predecessor, along the last axis. `before` precedes each communicator's first."""
    grown = np.empty_like(values)
    np.subtract(values[..., 1:], values[..., :-1], out=grown[..., 1:])
    grown[..., firsts] = values[..., firsts] - before
    return grown
