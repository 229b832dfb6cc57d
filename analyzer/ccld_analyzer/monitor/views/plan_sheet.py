"""A read-only copy of the work that a trainer planned for each rank in its latest steps."""

from typing import NamedTuple

import numpy as np

from ...state.columns import Column
from ...state.plans import STEPS_KEPT, Plans

# The copy is made every 2 s. To keep that cheap, it holds fewer steps for a job of more than 1,024 ranks.
_MAX_PLANS, _MIN_STEPS = 1 << 17, 8
# Averaging over this many windows reduces 10% noise per step to about 3% or less.
_WINDOWS_FOR_RATIO = 16


class PlanSheet(NamedTuple):
    """Recent plans, with a row for each rank in rank order. Any thread may read it."""

    plans: Column  # a column for each step, newest first; `step` is -1 where there is no plan
    ratio: Column  # measured time divided by planned time, relative to the rank's peers; NaN where unknown


def plan_sheet(plans: Plans, rows: Column) -> PlanSheet | None:
    if len(plans) < len(rows):
        return None
    count = min(max(_MAX_PLANS // len(rows), _MIN_STEPS), STEPS_KEPT)
    cells = plans.cells.take((plans.step.max() - np.arange(count)) % STEPS_KEPT, axis=1).take(rows, axis=0)
    cells["step"][cells["step"] > plans.step[rows, None]] = -1  # the trainer has gone back to a checkpoint
    spent = plans.overruns.latest(_WINDOWS_FOR_RATIO)
    expected_s, over_s = spent.expected.sum(axis=0)[rows], spent.over.sum(axis=0)[rows]
    return PlanSheet(cells, 1 + over_s / np.where(expected_s > 0, expected_s, np.nan))
