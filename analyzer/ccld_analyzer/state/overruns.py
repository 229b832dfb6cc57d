"""How ranks have kept to their plans, in stretches of whole steps.

A cost model is off by a factor that all ranks share, so each is set against the pace of its peers in the same step.
"""

import statistics
from collections import deque
from typing import NamedTuple

import numpy as np

from .columns import Column
from .history import STRETCH_S

MAX_PLANNED_STRETCHES = 96
# With less than this part of the step's longest plan, a rank's time is mostly fixed costs, and says little of its pace.
_LEAST_WORK = 0.25
_LONE_STEPS_KEPT = 16
_STRETCHES_FOR_FACTOR = 16


class Spent(NamedTuple):
    """Seconds. The first three leave out the steps in which a rank could not be compared."""

    expected: Column  # its plan, at its peers' pace
    over: Column  # its computing beyond that
    lost: Column  # the part of that which lay beyond the longest plan too, and so held up the step
    opening: Column  # by how much longer than its peers it took to get to the step


class PlannedStretch(NamedTuple):
    first_step: int
    steps: int
    seconds: float
    ended_at: float
    factor: float  # measured over planned time, for all ranks together


class Overruns:
    def __init__(self) -> None:
        # By field of Spent, by place in the ring of stretches, and by rank's row; and the stretch under way.
        self._spent = np.zeros((len(Spent._fields), MAX_PLANNED_STRETCHES, 0), np.float32)
        self._open = np.zeros((len(Spent._fields), 0), np.float32)
        self.stretches: deque[PlannedStretch] = deque(maxlen=MAX_PLANNED_STRETCHES)
        self._closed = 0
        self._under_way: PlannedStretch | None = None
        self._lone: deque[tuple[int, float]] = deque(maxlen=_LONE_STEPS_KEPT)  # a rank's row, and its pace

    def cover(self, ranks: int) -> None:
        if (more := ranks - self._open.shape[1]) > 0:
            self._spent = np.pad(self._spent, ((0, 0), (0, 0), (0, more)))
            self._open = np.pad(self._open, ((0, 0), (0, more)))

    @property
    def factor(self) -> float:
        factors = [stretch.factor for stretch in self.stretches][-_STRETCHES_FOR_FACTOR:]
        return statistics.median_low(factors or [1.0])

    def latest(self, count: int = MAX_PLANNED_STRETCHES) -> Spent:
        """Tables with a row for each of the last stretches, oldest first, and a column for each rank."""
        places = np.arange(self._closed - min(count, len(self.stretches)), self._closed) % MAX_PLANNED_STRETCHES
        return Spent._make(self._spent.take(places, axis=1))

    def add(self, rows: Column, steps: Column, now: float) -> Column:
        """`steps` has a row of measured plans for each step, oldest first, and a column for each of `rows`.

        Returns what was expected of each, or NaN.
        """
        planned, measured = steps["planned_s"], steps["measured_s"]
        longest = planned.max(axis=1, keepdims=True)
        working = (planned >= _LEAST_WORK * longest) & (planned > 0) & (measured > 0)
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
            self._go_on(PlannedStretch(number, 1, step_s, now, factor))
        return np.asarray(expected)

    def _go_on(self, step: PlannedStretch) -> None:
        if so_far := self._under_way:
            step = step._replace(
                first_step=so_far.first_step, steps=so_far.steps + 1, seconds=so_far.seconds + step.seconds
            )
        self._under_way = step
        if step.seconds >= STRETCH_S:
            self._spent[:, self._closed % MAX_PLANNED_STRETCHES] = self._open
            self.stretches.append(step)
            self._open[:], self._closed, self._under_way = 0, self._closed + 1, None

    def _pace_when_alone(self, row: int, own: float) -> float:
        """A rank that has a step's only real work is set against the other ranks that have lately had it."""
        others = [pace for other, pace in self._lone if other != row]
        self._lone.append((row, own))
        return statistics.median(others or [np.nan])


def _longer_openings(steps: Column) -> Column:
    """A rank with more tokens than its peers may take longer to load them, in proportion."""
    opening, tokens = steps["opening_s"], np.maximum(steps["tokens"], 1).astype(np.float32)
    usual = _peers_medians(opening)
    return np.asarray(np.maximum(opening - usual * np.maximum(tokens / _peers_medians(tokens), 1), -usual))


def _peers_medians(values: Column) -> Column:
    """For each value, the median of the others in its row. NaN is no value, and the answer where there is none."""
    ordered, others = np.sort(values), np.isfinite(values).sum(axis=1, keepdims=True) - 1
    middles = np.zeros_like(values)
    for middle in ((others - 1) // 2, others // 2):
        at, after = (np.take_along_axis(ordered, (middle + more).clip(0, values.shape[1] - 1), 1) for more in (0, 1))
        middles += np.where(values > at, at, after)
    return np.where(np.isfinite(values) & (others > 0), middles / 2, np.nan)
