"""Applies the table of plans. Their figures are a trainer's, which nothing before this has checked."""

import numpy as np

from ccld_proto.tables import Rows

from ..state.columns import Column
from ..state.job import Job
from ..state.plans import COUNTS, PLAN
from .progress import counts

# With a rank's number, a step's fits in a cursor of REST.
_MOST_STEPS = 1 << 39
_LONGEST_S = 86_400.0
# Anything shorter is no work, and a ratio to it would be no pace.
_SHORTEST_S = 1e-6


def apply_plans(job: Job, rows: Column, told: Rows, now: float) -> None:
    """`rows` are the ranks' own, by plan. A plan with no sound step or time is left out."""
    plans = np.zeros(len(told), PLAN)
    for name in ("planned_s", "measured_s", "opening_s", "elapsed_s"):
        seconds = told[name]
        plans[name] = np.where(
            (seconds >= 0) & (seconds <= _LONGEST_S), np.where(seconds < _SHORTEST_S, 0, seconds), np.nan
        )
    for name in COUNTS:
        plans[name] = told[name]
    plans["step"], plans["tokens"] = counts(told["step"]), np.minimum(told["tokens"], 2**32 - 1)
    unmeasured = ~(plans["elapsed_s"] > 0) | np.isnan(plans["measured_s"])
    plans["measured_s"][unmeasured] = plans["elapsed_s"][unmeasured] = plans["expected_s"] = np.nan
    sound = (plans["step"] < _MOST_STEPS) & np.isfinite(plans["planned_s"])
    if sound.any():
        job.plans.cover(job.rank_table)
        job.plans.add(rows[sound], plans[sound], counts(told["sequence"])[sound], told["optimizer_steps"][sound], now)
