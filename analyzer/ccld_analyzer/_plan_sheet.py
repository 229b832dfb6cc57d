"""An attempt's latest plans as readers see them. Any thread may read a PlanSheet."""

from typing import NamedTuple

import numpy as np

from .state.columns import Column
from .state.plans import STEPS_KEPT, Plans

# A sheet is a copy, made every 2 s. So a job of more than 1,024 ranks has fewer steps on it.
_MOST_PLANS, _FEWEST_STEPS = 1 << 17, 8
# A rank's ratio is over so many stretches, in which a step's noise of 10% falls to about 3% or less.
_STRETCHES_FOR_RATIO = 16


class PlanSheet(NamedTuple):
    """A row for each rank of the roster."""

    plans: Column  # a column for each step, newest first; `step` is -1 where there is no plan
    ratio: Column  # its measured time over its plan at its peers' pace; NaN where unknown


def plan_sheet(plans: Plans, rows: Column) -> PlanSheet | None:
    if len(plans) < len(rows):
        return None
    count = min(max(_MOST_PLANS // len(rows), _FEWEST_STEPS), STEPS_KEPT)
    cells = plans.cells.take((plans.step.max() - np.arange(count)) % STEPS_KEPT, axis=1).take(rows, axis=0)
    cells["step"][cells["step"] > plans.step[rows, None]] = -1  # the trainer has gone back to a checkpoint
    spent = plans.overruns.latest(_STRETCHES_FOR_RATIO)
    expected_s, over_s = spent.expected.sum(axis=0)[rows], spent.over.sum(axis=0)[rows]
    return PlanSheet(cells, 1 + over_s / np.where(expected_s > 0, expected_s, np.nan))
