"""The recent timing of each communicator, for the slow rules.

A "point" is a collective whose timing every member has reported. A "window" is the time between two points,
and the history is a ring of windows. A few of the windows that leave the ring are kept for longer.
"""

from typing import Any, NamedTuple

import numpy as np

from .columns import Column, Table, column, run_starts
from .points import Points, growth
from .series import Readings, Series
from .usual_times import Kinds

# A window is at least this long. In a job that steps an optimizer it is also at least one step, because within a step
# uneven work looks just like a slow rank.
WINDOW_S = 0.5
MAX_WINDOWS = 128
# One in so many old windows is kept. They are picked by the golden ratio, which no job's rhythm can match.
_THINNED, _GOLDEN, _MAX_OLD_WINDOWS = 8, 0.6180339887498949, 64
_TWO_ROUNDS = np.arange(2 * MAX_WINDOWS) % MAX_WINDOWS


class Timing(NamedTuple):
    """A member's running totals when a collective completed. Only differences on one member have meaning."""

    clock_ns: int
    busy_ns: int  # inside this communicator's operations
    idle_ns: int  # the rank had no operation running
    step: int
    duration_ns: int = 0  # this and the next two describe this collective alone; 0 if unknown
    function: int = 0  # the ring's code
    size: int = 0


_CLOCK, _BUSY, _IDLE, _STEP, _DURATION, _FUNCTION, _SIZE = range(len(Timing._fields))
_TOTALS = _DURATION


class Window(NamedTuple):
    first: int  # the number of its first operation
    operations: int
    steps: int
    seconds: float
    ended_at: float
    # The time in operations of the member that waited least, which is chosen again at each point.
    least_busy_s: float
    # The time that the window would have saved if all members had computed for their mean time between points.
    uneven_s: float
    # The sum over its points of the square of the longest time that any member spent outside operations.
    gap_squares: float
    # Sums over the sampled symmetric operations: the longest time on any member, the shortest, and the usual value of
    # the shortest.
    longest_s: float
    shortest_s: float
    usual_s: float
    kind: int  # the kind of operation that took longest, or 0


def _window(values: list[Any]) -> Window:
    return Window._make((*map(int, values[:3]), *values[3:-1], int(values[-1])))


class Cohort(Table):
    """The histories of all of a job's communicators of one size, with one row for each communicator."""

    communicator = column(np.int32, -1)  # its row in the job's table of communicators; -1 if free
    # For each slot in the ring of `windows`: a copy of its seconds, to read in bulk, and how many members stepped.
    seconds = column(np.float32, shape=(MAX_WINDOWS,))
    steppers = column(np.int32, shape=(MAX_WINDOWS,))
    # The open window: the point at which it began, and its `least_busy_s`, `uneven_s`, `gap_squares` and `longest_s`.
    _began = column(np.int64)
    _began_clock_ns = column(np.int64)
    _began_steps = column(np.int64)
    _sums = column(np.float64, shape=(4,))

    def __init__(self, size: int) -> None:
        self.size = size
        # Seconds, for each slot in the ring of `windows` and each local rank.
        self.elapsed = column(np.float32, shape=(MAX_WINDOWS, size))
        self.busy = column(np.float32, shape=(MAX_WINDOWS, size))
        self.idle = column(np.float32, shape=(MAX_WINDOWS, size))
        self.old_idle = column(np.float32, shape=(_MAX_OLD_WINDOWS, size))  # for each slot in the ring of `old_windows`
        # Each member's totals at the last point, and at the one that began the window.
        self._last = column(np.int64, shape=(_TOTALS, size))
        self._first = column(np.int64, shape=(_TOTALS, size))
        super().__init__()
        self.windows = Series(MAX_WINDOWS, len(Window._fields), _window)
        self.old_windows = Series(_MAX_OLD_WINDOWS, len(Window._fields), _window)
        self.kinds = Kinds()

    def admit(self, communicators: Column) -> Column:
        """Give each of these communicators a row, and return the rows."""
        free = np.flatnonzero(self.communicator < 0)[: len(communicators)]
        more = len(communicators) - len(free)
        self.windows.extend(more)
        self.old_windows.extend(more)
        rows = np.concatenate([free, self.extend(more) + np.arange(more)])
        self.communicator[rows] = communicators
        return rows

    def release(self, rows: Column) -> None:
        self.communicator[rows], self._began[rows], self._sums[rows], self.windows.count[rows] = -1, 0, 0, 0
        self.old_windows.count[rows] = 0
        self.kinds.forget(rows)

    def abandon_windows(self) -> None:
        """Discard the open windows. The next point of each communicator starts a new one."""
        self._began[:] = 0
        self.kinds.discard(np.arange(len(self)))

    def recent(self, rows: Column, count: int) -> Column:
        """Return the indices of each row's last `count` windows, newest first, in a flattened column of rings."""
        return np.asarray(self.windows.places(rows, count) + (rows * MAX_WINDOWS)[:, None])

    def add(self, rows: Column, points: Points, stepping: Column, now: float) -> None:
        """Add points, and close the windows that are long enough. `rows` and `stepping` have one entry a point."""
        values, starts = points.values, run_starts(rows)
        firsts = starts.nonzero()[0]
        lasts = np.concatenate([firsts[1:], [len(rows)]]) - 1
        # Sum the steps over all members, because only one of them may still be stepping.
        clocks_ns, steps = values[_CLOCK, 0], values[_STEP].sum(axis=0)
        before = self._last[rows[firsts]].transpose(1, 2, 0)
        self._last[rows[lasts]] = values[:_TOTALS, :, lasts].transpose(2, 0, 1)
        sums, kinds, sampled = self._between(rows, values, firsts, before)

        def begin(places: Column) -> None:
            into = rows[places]
            self._began[into], self._began_clock_ns[into] = points.numbers[places], clocks_ns[places]
            self._began_steps[into], self._sums[into] = steps[places], 0
            self._first[into] = values[:_TOTALS, :, places].transpose(2, 0, 1)

        new = starts & (self._began[rows] == 0)
        if new.any():
            begin(np.flatnonzero(new))
        left = (~new).nonzero()[0]
        while len(left):  # each round closes one window of every communicator that has one due
            into = rows[left]
            due = np.abs(clocks_ns[left] - self._began_clock_ns[into]) >= WINDOW_S * 1e9
            due &= ~stepping[left] | (steps[left] != self._began_steps[into])
            closing = left[due]
            closing = closing[run_starts(rows[closing])]
            until = np.full(len(self), len(rows))
            until[rows[closing]] = closing
            inside = left <= until[into]
            taken, left = left[inside], left[~inside]
            heads = run_starts(rows[taken]).nonzero()[0]
            self._sums[rows[taken[heads]]] += np.add.reduceat(sums[taken], heads)
            self.kinds.add(kinds[taken], sampled[taken])
            if len(closing):
                self._close(rows[closing], points.numbers[closing], values[:_TOTALS, :, closing], now)
                begin(closing)

    def _between(self, rows: Column, values: Column, firsts: Column, before: Column) -> tuple[Column, Column, Column]:
        """Return, for each point: what it adds to its window's sums, its kind's index, and its least time and size."""
        # A GPU's clock is too large for a float to keep its nanoseconds, so subtract first.
        busy, idle = growth(values[_BUSY : _IDLE + 1], firsts, before[_BUSY : _IDLE + 1])
        # Over several steps, random differences between ranks shrink by the square root of the number of steps.
        evened = np.sqrt(np.maximum(growth(values[_STEP, 0], firsts, before[_STEP, 0]), 1))
        gaps_ns = idle.max(axis=0)
        uneven_ns = (gaps_ns - idle.sum(axis=0) / self.size) * evened
        least_ns, sizes = values[_DURATION].min(axis=0), values[_SIZE, 0]
        kinds = self.kinds.places(rows, values[_FUNCTION, 0], sizes * (least_ns > 0))
        longest_ns = values[_DURATION].max(axis=0) * (kinds >= 0)
        sums = np.array([busy.min(axis=0), uneven_ns, (gaps_ns / 1e9) * gaps_ns, longest_ns]).T / 1e9
        return sums, kinds, np.array([least_ns / 1e9, sizes]).T

    def _close(self, rows: Column, numbers: Column, totals: Column, now: float) -> None:
        whole = totals - self._first[rows].transpose(1, 2, 0)
        valid = whole.min(axis=(0, 1)) >= 0  # a negative difference means that a clock was reset
        if not valid.all():
            self.kinds.discard(rows[~valid])
            rows, numbers, whole = rows[valid], numbers[valid], whole[..., valid]
        self._keep_some_old_windows(rows)
        places = self.windows.count[rows] % MAX_WINDOWS
        spent_s, largest = whole[:_STEP].swapaxes(1, 2) / 1e9, whole.max(axis=1)
        self.elapsed[rows, places], self.busy[rows, places], self.idle[rows, places] = spent_s
        self.seconds[rows, places], self.steppers[rows, places] = largest[_CLOCK] / 1e9, (whole[_STEP] > 0).sum(axis=0)
        began, (least_busy_s, *other_sums) = self._began[rows], self._sums[rows].T
        extent = began + 1, numbers - began, largest[_STEP], largest[_CLOCK] / 1e9
        sums = np.full(len(rows), now), np.maximum(least_busy_s, 0), *other_sums
        self.windows.append(rows, np.array([*extent, *sums, *self.kinds.close(rows, len(self))]).T)

    def _keep_some_old_windows(self, rows: Column) -> None:
        """Copy a sample of the windows that these rows' next windows will overwrite."""
        counts = self.windows.count[rows]
        if len(rows := rows[(counts >= MAX_WINDOWS) & (counts * _GOLDEN % 1 < 1 / _THINNED)]):
            oldest = self.idle[rows, self.windows.count[rows] % MAX_WINDOWS]
            self.old_idle[rows, self.old_windows.count[rows] % _MAX_OLD_WINDOWS] = oldest
            self.old_windows.append(rows, self.windows.back(rows, MAX_WINDOWS - 1))


class Unrolled:
    """A view of a ring of windows, indexed oldest first. It avoids copying the whole ring to read a part."""

    __slots__ = ("_order", "_ring")

    def __init__(self, ring: Column, count: int) -> None:
        oldest = max(count - MAX_WINDOWS, 0) % MAX_WINDOWS
        self._ring, self._order = ring, _TWO_ROUNDS[oldest : oldest + min(count, MAX_WINDOWS)]

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, index: slice | Column | tuple[slice, int | Column]) -> Column:
        ring, windows = (self._ring[:, index[1]], index[0]) if isinstance(index, tuple) else (self._ring, index)
        return ring.take(self._order[windows], axis=0)


class History:
    """One communicator's history. Its tables have a row for each window, oldest first, and a column per member."""

    __slots__ = ("cohort", "row")

    def __init__(self, cohort: Cohort, row: int) -> None:
        self.cohort, self.row = cohort, row

    @property
    def windows(self) -> Readings[Window]:
        return self.cohort.windows.of(self.row)

    @property
    def elapsed(self) -> Unrolled:
        return self._table(self.cohort.elapsed)

    @property
    def busy(self) -> Unrolled:
        return self._table(self.cohort.busy)

    @property
    def idle(self) -> Unrolled:
        return self._table(self.cohort.idle)

    @property
    def steppers(self) -> Unrolled:
        return self._table(self.cohort.steppers)

    def with_past(self, members: Column) -> tuple[Column, Column]:
        """Return the kept old windows and then the recent ones, and these members' idle seconds in each."""
        old = self.cohort.old_windows.of(self.row)
        slots = (self.cohort.old_windows.count.item(self.row) + np.arange(-len(old), 0)) % _MAX_OLD_WINDOWS
        idle = self.cohort.old_idle[self.row][slots[:, None], members], self.idle[:, members]
        return np.concatenate([old.array(), self.windows.array()]), np.concatenate(idle)

    def _table(self, rings: Column) -> Unrolled:
        return Unrolled(rings[self.row], self.cohort.windows.count.item(self.row))


_EMPTY_COHORT = Cohort(1)
NO_HISTORY = History(_EMPTY_COHORT, _EMPTY_COHORT.admit(np.zeros(1, int)).item())
