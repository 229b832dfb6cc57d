"""What a trainer planned for each rank in its last steps, and how long each plan really took."""

import math

import numpy as np

from .columns import Column, Table, column
from .overruns import Overruns
from .ranks import STEPPING_S, Ranks

# Agents report once a second, and up to 50 of the shortest steps fit in a second.
STEPS_KEPT = 128
_TIMES = ("planned_s", "measured_s", "expected_s", "opening_s", "elapsed_s")  # all but the first are NaN until known
COUNTS = ("parallel_size", "passes", "recomputed_layers", "layers")
PLAN = np.dtype([("step", "i8"), *((n, "f4") for n in _TIMES), ("tokens", "u4"), *((n, "u2") for n in COUNTS)])
_NO_PLAN = np.array((-1, *[np.nan] * len(_TIMES), 0, *[0] * len(COUNTS)), PLAN)


class Plans(Table):
    """Each rank's recent plans, by the rank's row. The table is empty until the first plan arrives."""

    cells = column(PLAN, shape=(STEPS_KEPT,))  # indexed by step, modulo STEPS_KEPT
    # For a rank's latest plan: its sequence number, its step, and the optimizer steps made before it.
    sequence = column(np.int64, -1)
    step = column(np.int64, -1)
    optimizer_steps = column(np.int64)

    def __init__(self) -> None:
        super().__init__()
        self.overruns = Overruns()
        self.received_at = -math.inf
        self._compared = np.full(STEPS_KEPT, -1)  # for each slot, the step that `overruns` was last given
        self._unsettled = np.zeros(STEPS_KEPT, bool)

    def cover(self, ranks: Ranks) -> None:
        if (more := len(ranks) - len(self)) > 0:
            first = self.extend(more)
            self.cells[first:] = _NO_PLAN

    def add(self, rows: Column, plans: Column, sequences: Column, optimizer_steps: Column, now: float) -> None:
        """Store plans, with each rank's oldest first. Call `cover` first, so that their ranks have rows."""
        places = plans["step"] % STEPS_KEPT
        # Keep a plan that is already measured: a new stream repeats every plan, and a second agent may lag.
        known = self.cells["step"][rows, places] == plans["step"]
        known &= np.isfinite(self.cells["measured_s"][rows, places]) & (sequences <= self.sequence[rows])
        self.cells[rows[~known], places[~known]] = plans[~known]
        self._unsettled[places], self.received_at = True, now
        newer = sequences > self.sequence[rows]
        rows = rows[newer]
        self.sequence[rows], self.step[rows] = sequences[newer], plans["step"][newer]
        self.optimizer_steps[rows] = optimizer_steps[newer]

    def settle(self, ranks: Ranks, now: float) -> None:
        """Compare the ranks in each step that all of them have measured. Silent ranks are left out."""
        if not len(self):
            return
        self.cover(ranks)
        self.overruns.cover(len(ranks))
        places, self._unsettled = np.flatnonzero(self._unsettled), np.zeros(STEPS_KEPT, bool)
        rows = np.flatnonzero((self.step >= 0) & ~ranks.silent(now))
        if not (len(places) and len(rows)):
            return
        steps = self.cells.take(places, axis=1).take(rows, axis=0).T
        numbers = steps["step"][:, 0]
        whole = ((steps["step"] == numbers[:, None]) & np.isfinite(steps["measured_s"])).all(axis=1)
        if len(due := np.flatnonzero(whole & (numbers != self._compared[places]))):
            due = due[numbers[due].argsort()]
            self._compared[places[due]] = numbers[due]
            self.cells["expected_s"][rows, places[due, None]] = self.overruns.add(rows, steps.take(due, axis=0), now)

    def skip_planned_steps(self) -> None:
        """Leave the steps that have been planned so far out of the comparison of ranks."""
        self._compared[:] = self.cells["step"].max(axis=0, initial=-1)

    def are_followed(self, ranks: Ranks, now: float) -> bool:
        """Return whether the job follows plans, which makes its work uneven on purpose.

        This stays true for a while after the last plan, until the planned steps have left the histories.
        """
        if not len(self):
            return False
        stepped_on = ranks.steps[: len(self)] > self.optimizer_steps + 1
        return now - self.received_at < STEPPING_S or not stepped_on[self.step >= 0].all()

    def under_way(self, ranks: Ranks) -> Column:
        """Return, for each rank, the seconds planned for the passes that it is running now, or 0."""
        rows, planned_s = np.flatnonzero(self.step >= 0), np.zeros(len(ranks))
        places = self.step[rows] % STEPS_KEPT
        # A GPU may still be in the passes when its host has stepped the optimizer.
        inside = (ranks.steps[rows] == self.optimizer_steps[rows]) | ranks.unstarted[rows]
        inside &= np.isnan(self.cells["measured_s"][rows, places])
        planned_s[rows[inside]] = self.cells["planned_s"][rows, places][inside]
        return planned_s
