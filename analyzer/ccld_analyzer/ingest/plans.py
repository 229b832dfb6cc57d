"""Applies the table of plans. The figures come from a trainer, and nothing has checked them yet."""

import numpy as np

from ccld_proto.tables import Rows

from ..state.columns import Column
from ..state.job import Job
from ..state.plans import COUNTS, PLAN
from .progress import counts

# A step's number must fit in a REST cursor, together with a rank's number.
_MAX_STEPS = 1 << 39
_LONGEST_S = 86_400.0
# A shorter time counts as no work, because a ratio to it would mean nothing.
_SHORTEST_S = 1e-6


def apply_plans(job: Job, rows: Column, reported: Rows, now: float) -> None:
    """Store plans, leaving out those with an invalid step or planned time. `rows` has each plan's rank."""
    plans = np.zeros(len(reported), PLAN)
    for name in ("planned_s", "measured_s", "opening_s", "elapsed_s"):
        seconds = reported[name]
        plausible = (seconds >= 0) & (seconds <= _LONGEST_S)
        plans[name] = np.where(plausible, np.where(seconds < _SHORTEST_S, 0, seconds), np.nan)
    for name in COUNTS:
        plans[name] = reported[name]
    plans["step"], plans["tokens"] = counts(reported["step"]), np.minimum(reported["tokens"], 2**32 - 1)
    unmeasured = ~(plans["elapsed_s"] > 0) | np.isnan(plans["measured_s"])
    plans["measured_s"][unmeasured] = plans["elapsed_s"][unmeasured] = plans["expected_s"] = np.nan
    valid = (plans["step"] < _MAX_STEPS) & np.isfinite(plans["planned_s"])
    if valid.any():
        sequences, optimizer_steps = counts(reported["sequence"])[valid], reported["optimizer_steps"][valid]
        job.plans.cover(job.rank_table)
        job.plans.add(rows[valid], plans[valid], sequences, optimizer_steps, now)
