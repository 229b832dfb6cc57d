"""Measures how far each rank overruns the time that a trainer planned for it, over windows of whole steps.

The trainer's cost model is off by a factor that all ranks share. So each rank's "pace", which is its measured time over
its planned time, is compared with its peers' pace in the same step.
"""

import statistics
from collections import deque
from typing import NamedTuple

import numpy as np

from .columns import Column
from .history import WINDOW_S

MAX_PLANNED_WINDOWS = 96
# A rank with less than this share of the step's longest plan has mostly fixed costs, so its pace means little.
_MIN_WORK_SHARE = 0.25
_LONE_STEPS_KEPT = 16
_WINDOWS_FOR_FACTOR = 16


class Spent(NamedTuple):
    """Each rank's seconds in a window. The first three omit steps in which the rank could not be compared."""

    expected: Column  # its planned time, at its peers' pace
    over: Column  # its compute time beyond `expected`
    lost: Column  # the part of `over` beyond the longest plan, which delayed the step
    opening: Column  # how much longer than its peers it took to set up the step


class PlannedWindow(NamedTuple):
    first_step: int
    steps: int
    seconds: float
    ended_at: float
    factor: float  # measured over planned time, for all ranks together


class Overruns:
    def __init__(self) -> None:
        # `_spent` is indexed by field of Spent, slot in the ring of windows and rank's row. `_open` is the open
        # window.
        self._spent = np.zeros((len(Spent._fields), MAX_PLANNED_WINDOWS, 0), np.float32)
        self._open = np.zeros((len(Spent._fields), 0), np.float32)
        self.windows: deque[PlannedWindow] = deque(maxlen=MAX_PLANNED_WINDOWS)
        self._closed = 0
        self._open_window: PlannedWindow | None = None
        self._lone: deque[tuple[int, float]] = deque(maxlen=_LONE_STEPS_KEPT)  # a rank's row, and its pace

    def cover(self, ranks: int) -> None:
        if (more := ranks - self._open.shape[1]) > 0:
            self._spent = np.pad(self._spent, ((0, 0), (0, 0), (0, more)))
            self._open = np.pad(self._open, ((0, 0), (0, more)))

    @property
    def factor(self) -> float:
        factors = [window.factor for window in self.windows][-_WINDOWS_FOR_FACTOR:]
        return statistics.median_low(factors or [1.0])

    def latest(self, count: int = MAX_PLANNED_WINDOWS) -> Spent:
        """Return tables with a row for each of the last `count` windows, oldest first, and a column for each rank."""
        places = np.arange(self._closed - min(count, len(self.windows)), self._closed) % MAX_PLANNED_WINDOWS
        return Spent._make(self._spent.take(places, axis=1))

    def add(self, rows: Column, steps: Column, now: float) -> Column:
        """Add measured steps, and return the time that was expected of each rank in each step, or NaN.

        `steps` has a row of plans for each step, oldest first, and a column for each rank in `rows`.
        """
        planned, measured = steps["planned_s"], steps["measured_s"]
        longest = planned.max(axis=1, keepdims=True)
        working = (planned >= _MIN_WORK_SHARE * longest) & (planned > 0) & (measured > 0)
        paces = np.where(working, measured, np.nan) / np.maximum(planned, 1e-9)
        usual = _peers_medians(paces)
        for step in np.flatnonzero(working.sum(axis=1) == 1).tolist():
            place = int(working[step].argmax())
            usual[step, place] = self._pace_when_alone(rows.item(place), paces.item(step, place))
        expected = usual * planned
        parts = expected, measured - expected, np.maximum(measured - usual * longest, 0), _longer_openings(steps)
        spent = np.nan_to_num(np.stack(parts, axis=1))
        seconds = np.maximum(np.sort(steps["elapsed_s"])[:, len(rows) // 2], measured.max(axis=1))
        factors = measured.sum(axis=1) / np.maximum(planned.sum(axis=1), 1e-9)
        for number, step_s, factor, own in zip(
            steps["step"][:, 0].tolist(), seconds.tolist(), factors.tolist(), spent, strict=True
        ):
            self._open[:, rows] += own
            self._extend_window(PlannedWindow(number, 1, step_s, now, factor))
        return np.asarray(expected)

    def _extend_window(self, step: PlannedWindow) -> None:
        if so_far := self._open_window:
            step = step._replace(
                first_step=so_far.first_step, steps=so_far.steps + 1, seconds=so_far.seconds + step.seconds
            )
        self._open_window = step
        if step.seconds >= WINDOW_S:
            self._spent[:, self._closed % MAX_PLANNED_WINDOWS] = self._open
            self.windows.append(step)
            self._open[:], self._closed, self._open_window = 0, self._closed + 1, None

    def _pace_when_alone(self, row: int, own: float) -> float:
        """Return the usual pace for a step's only busy rank: that of other ranks that were recently the only one."""
        others = [pace for other, pace in self._lone if other != row]
        self._lone.append((row, own))
        return statistics.median(others or [np.nan])


def _longer_openings(steps: Column) -> Column:
    """Return each rank's extra setup time over its peers, allowing proportionally more for more tokens."""
    opening, tokens = steps["opening_s"], np.maximum(steps["tokens"], 1).astype(np.float32)
    usual = _peers_medians(opening)
    return np.asarray(np.maximum(opening - usual * np.maximum(tokens / _peers_medians(tokens), 1), -usual))


def _peers_medians(values: Column) -> Column:
    """Return, for each value, the median of the others in its row. NaN is skipped, and is returned if none remain."""
    ordered, others = np.sort(values), np.isfinite(values).sum(axis=1, keepdims=True) - 1
    middles = np.zeros_like(values)
    for middle in ((others - 1) // 2, others // 2):
        at, after = (np.take_along_axis(ordered, (middle + more).clip(0, values.shape[1] - 1), 1) for more in (0, 1))
        middles += np.where(values > at, at, after)
    return np.where(np.isfinite(values) & (others > 0), middles / 2, np.nan)
