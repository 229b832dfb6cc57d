"""Maps the timing of one simulated step to each rank's position at any moment within it."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..timing.layout import Array
from ..timing.scenario import Scenario
from ..timing.timeline import LATENCY_S, Steps, Timeline
from .groups import GRADIENTS, MODEL, TENSOR
from .programs import TAIL

_TIMED = {GRADIENTS: "data", TENSOR: "tensor", MODEL: "model"}
_TAIL_S = LATENCY_S * len(TAIL)


class Totals(NamedTuple):
    """Each rank's running totals since the job began, in seconds."""

    idle: Array
    longest_operation: Array
    longest_gap: Array
    collection: Array
    run_queue: Array


class Step:
    def __init__(self, scenario: Scenario, run: Steps, index: int, before: "Step | None") -> None:
        self.run, self._index, self.layout, self.seed = run, index, scenario.layout, scenario.seed
        self.number: int = before.number + 1 if before else 0
        self.began_s: float = before.ends_s if before else 0.0
        self.ends_s: float = self.began_s + float(run.seconds[index]) + _TAIL_S
        self.before: Totals = before.after if before else Totals(*np.zeros((5, scenario.ranks)))
        own = run.idle, run.longest_operation, run.longest_gap, run.work.collection, run.work.run_queue
        self.after: Totals = Totals(*(total + self._own(one) for total, one in zip(self.before, own, strict=True)))
        self.collections: Array = (before.collections if before else 0) + (self._own(run.work.collection) > 0)
        timed = {group: run.groups[name] for group, name in _TIMED.items() if name in run.groups}
        self.busy_before: dict[int, Array] = before._busy_after if before else dict.fromkeys(timed, 0.0)
        self._busy_after: dict[int, Array] = {g: self.busy_before[g] + self._own(timed[g].busy) for g in timed}
        self._points: dict[tuple[int, int], Array] = {}
        self.launching_s = self.began_s + self._own(run.work.lead)
        buckets = range(len(timed[GRADIENTS].sizes)) if GRADIENTS in timed else ()
        ends = [self._flat(timed[GRADIENTS].at(np.array([index]), np.array([place]))[0][0]) for place in buckets]
        # By rank: when its forward and backward passes begin and end, then when each gradient bucket ends.
        self._moments_s = self.began_s + np.stack([self._own(run.began), self._own(run.done), *ends], axis=1)

    def places(self, ranks: Array, passes: Array, lengths: Array, now: float) -> Array:
        """Return how many of this step's communication kernels each rank has completed at the time `now`.

        A rank has `lengths` kernels. The first `passes` of them are spread evenly over its forward and backward passes.
        """
        if now >= self.ends_s:
            return lengths
        moments_s = self._moments_s[ranks]
        share = np.clip((now - moments_s[:, 0]) / (moments_s[:, 1] - moments_s[:, 0]), 0, 1)
        return (share * passes).astype(np.int64) + (moments_s[:, 2:] <= now).sum(axis=1)

    def reached_s(self, ranks: Array, passes: Array, places: Array) -> Array:
        """Return the time at which each rank had completed `places` kernels."""
        moments_s, beyond = self._moments_s[ranks], places - passes + 1
        within_s = moments_s[:, 0] + places / passes * (moments_s[:, 1] - moments_s[:, 0])
        bucket_s = moments_s[np.arange(len(ranks)), np.clip(beyond, 0, moments_s.shape[1] - 1)]
        after_s = np.where(beyond < moments_s.shape[1], bucket_s, self.ends_s)
        return np.where(places == 0, self.launching_s[ranks], np.where(places < passes, within_s, after_s))

    def point(self, group: int, place: int) -> Array:
        """Return each rank's timing sample of one collective: its clock, busy total, idle total and duration, in ns."""
        if (group, place) not in self._points:
            columns = self._timed(group, place) if group in _TIMED else self._in_tail(group, place)
            point = self._points[group, place] = np.empty((self.layout.size, 4), np.int64)
            for column, seconds in enumerate(columns):
                point[:, column] = seconds * 1e9
        return self._points[group, place]

    def _timed(self, group: int, place: int) -> tuple[Array, ...]:
        within = self.run.groups[_TIMED[group]].at(np.array([self._index]), np.array([place]))
        clock, busy, idle, duration = (self._flat(column[0]) for column in within)
        return self.began_s + clock, self.busy_before[group] + busy, self.before.idle + idle, duration

    def _in_tail(self, group: int, place: int) -> tuple[Array, ...]:
        turns = [turn for turn, (other, _) in enumerate(TAIL, start=1) if other == group]
        busy_s = (self.number * len(turns) + place + 1) * LATENCY_S
        return self.ends_s - _TAIL_S + turns[place] * LATENCY_S, busy_s, self.after.idle, LATENCY_S

    def _own(self, by_step: Array) -> Array:
        return self._flat(by_step[self._index])

    def _flat(self, values: Array) -> Array:
        whole = values.size == math.prod(self.layout)
        return (values if whole else np.broadcast_to(values, self.layout)).ravel()


def steps_of(scenario: Scenario) -> Iterator[Step]:
    step = None
    for run, count in Timeline(scenario).runs():
        for index in range(count):
            yield (step := Step(scenario, run, index, step))
