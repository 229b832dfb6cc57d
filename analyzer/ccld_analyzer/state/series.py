"""Ring buffers that hold the last few readings of each row of a table."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar, overload

import numpy as np

from .columns import Column, Table, column

_Reading = TypeVar("_Reading")
# For this few rows, reading all of their readings at once is faster than a search.
_FEW_ROWS = 64


class Series(Table, Generic[_Reading]):
    """A ring of `depth` readings for each row. `make` turns one reading's numbers into a named tuple."""

    count = column(np.int64)  # since the row was last cleared

    def __init__(self, depth: int, width: int, make: Callable[[list[Any]], _Reading]) -> None:
        self.depth, self.make = depth, make
        # Indexed by slot and then by row. Rows mostly advance together, so their last readings are adjacent in memory.
        self.values = np.zeros((depth, 0, width))
        super().__init__()

    def extend(self, count: int) -> int:
        first = super().extend(count)
        if self._capacity > self.values.shape[1]:
            earlier, self.values = self.values, np.zeros((self.depth, self._capacity, self.values.shape[2]))
            written = self.count.max()  # pages that are never written take no memory
            self.values[:written, :first] = earlier[:written, :first]
        return first

    def of(self, row: int) -> "Readings[_Reading]":
        return Readings(self, row)

    def lengths(self, rows: Column) -> Column:
        return np.asarray(np.minimum(self.count[rows], self.depth))

    def append(self, rows: Column, readings: Column) -> None:
        """Append one reading to each of `rows`. If a row is listed twice, only its later reading is kept."""
        counts = self.count[rows]
        self.values[counts % self.depth, rows] = readings
        self.count[rows] = counts + 1

    def back(self, rows: Column, steps: int | Column = 0, field: int | None = None) -> Column:
        """Return the reading that is `steps` before each row's last one, or its oldest if it has too few."""
        steps = min(steps, self.depth - 1) if isinstance(steps, int) else np.minimum(steps, self.depth - 1)
        places = np.maximum(self.count[rows] - (steps + 1), 0)
        return self._at((places - places // self.depth * self.depth) * self._capacity + rows, field)

    def places(self, rows: Column, count: int) -> Column:
        """Return the slots of each row's last `count` readings, newest first. A short row repeats its oldest."""
        counts = self.count[rows]
        return np.asarray(_newest_first(self.depth)[np.minimum(counts, counts % self.depth + self.depth), :count])

    def recent(self, rows: Column, count: int, field: int | None = None) -> Column:
        """Return each row's last `count` readings, newest first. A short row repeats its oldest."""
        return self._at(self.places(rows, count) * self._capacity + rows[:, None], field)

    def within(self, rows: Column, field: int, span_s: float) -> Column:
        """Return how many earlier readings of each row are within `span_s` of its last. `field` must never decrease."""
        earlier = np.maximum(self.lengths(rows) - 1, 0)
        if len(rows) <= _FEW_ROWS:
            moments = self.recent(rows, self.depth, field)
            return np.asarray(np.minimum((moments[:, 1:] >= moments[:, :1] - span_s).sum(axis=1), earlier))
        # Readings come about once a second, so few rows are more than a step from this guess.
        earliest, steps = self.back(rows, 0, field) - span_s, np.minimum(int(span_s), earlier)
        inside = self.back(rows, steps, field) >= earliest
        unsure = np.flatnonzero(inside & (steps < earlier))
        while len(unsure := unsure[self.back(rows[unsure], steps[unsure] + 1, field) >= earliest[unsure]]):
            steps[unsure] += 1
            unsure = unsure[steps[unsure] < earlier[unsure]]
        unsure = np.flatnonzero(~inside)
        while len(unsure):
            steps[unsure] -= 1
            unsure = unsure[self.back(rows[unsure], steps[unsure], field) < earliest[unsure]]
        return np.asarray(steps)

    def _at(self, cells: Column, field: int | None) -> Column:
        readings = self.values.reshape(-1, self.values.shape[2])
        return np.asarray(readings.take(cells, axis=0) if field is None else readings[:, field][cells])


@functools.cache
def _newest_first(depth: int) -> Column:
    """Return a ring's slots, newest first, for each count of readings up to two laps. Later laps repeat the second."""
    return np.asarray(np.maximum(np.arange(2 * depth)[:, None] - 1 - np.arange(depth), 0) % depth)


class Readings(Sequence[_Reading]):
    """The readings of one row of a Series, oldest first."""

    __slots__ = ("_row", "_series")

    def __init__(self, series: Series[_Reading], row: int) -> None:
        self._series, self._row = series, row

    def __len__(self) -> int:
        return min(int(self._series.count.item(self._row)), self._series.depth)

    @overload
    def __getitem__(self, place: int) -> _Reading: ...

    @overload
    def __getitem__(self, place: slice) -> list[_Reading]: ...

    def __getitem__(self, place: int | slice) -> _Reading | list[_Reading]:
        series = self._series
        if isinstance(place, slice):
            return list(map(series.make, self.array()[place].tolist()))
        count = series.count.item(self._row)
        length = min(count, series.depth)
        if not -length <= place < length:
            raise IndexError(place)
        return series.make(series.values[(count - length + place % length) % series.depth, self._row].tolist())

    def __iter__(self) -> Iterator[_Reading]:
        return map(self._series.make, self.array().tolist())

    def array(self) -> Column:
        """Return the readings as one array, which may be a view: do not write to it."""
        ring, count = self._series.values[:, self._row], self._series.count.item(self._row)
        oldest = count % len(ring)
        return ring[:count] if count <= len(ring) else np.concatenate([ring[oldest:], ring[:oldest]])

    def append(self, reading: Any) -> None:
        self._series.append(np.array([self._row]), np.array([reading]))

    def clear(self) -> None:
        self._series.count[self._row] = 0
