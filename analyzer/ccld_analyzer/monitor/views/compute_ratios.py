"""Each rank's recent step time and share of time spent computing. These are for display: no verdict uses them."""

import numpy as np

from ...state.columns import Column
from ...state.history import Window
from ...state.job import Job
from ...state.vitals import Pace, growths

_SPAN_S = 2.5
_WINDOWS = 4
# A reading is out of date once it is older than both this and two steps.
_FRESH_S = 5.0


def recent_ratios(job: Job, now: float) -> tuple[Column, Column]:
    """Return each rank's step time, and its share of time with no operation running. NaN means unknown."""
    paces, rows = job.rank_table.paces, np.arange(len(job.rank_table))
    grown = dict(zip(Pace._fields, growths(paces, rows, _SPAN_S).T, strict=True))
    step_s = _quotients(grown["clock_s"], grown["steps"] * (paces.count > 1))
    step_s[now - paces.back(rows, 0, 0) > np.maximum(2 * step_s, _FRESH_S)] = np.nan
    ratios = _quotients(grown["idle_s"], grown["clock_s"] * ~np.isnan(step_s))
    if (stepless := np.isnan(ratios)).any():
        ratios[stepless] = _between_operations(job, now)[stepless]
    return step_s, ratios.clip(0, 1)


def _between_operations(job: Job, now: float) -> Column:
    """Return each rank's share of time outside operations, for ranks that step no optimizer."""
    sums = np.zeros((2, len(job.rank_table) + 1))  # the extra column is for unknown members
    for cohort in job.communicator_table.cohorts.values():
        rows = np.flatnonzero((cohort.communicator >= 0) & (cohort.windows.count > 0))
        last = Window(*cohort.windows.back(rows).T)
        rows = rows[now - last.ended_at <= np.maximum(2 * last.seconds, _FRESH_S)]
        members = job.communicator_table.first[cohort.communicator[rows], None] + np.arange(cohort.size)
        owners = job.member_table.rank[members].ravel() % sums.shape[1]
        places = rows[:, None], cohort.windows.places(rows, _WINDOWS)
        for total, seconds in zip(sums, (cohort.idle, cohort.elapsed), strict=True):
            total += np.bincount(owners, seconds[places].sum(axis=1).ravel(), len(total))
    return _quotients(*sums[:, :-1])


def _quotients(dividends: Column, divisors: Column) -> Column:
    return np.asarray(np.divide(dividends, divisors, out=np.full(len(divisors), np.nan), where=divisors > 0))
