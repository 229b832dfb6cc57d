"""Applies the tables that say how ranks spent their time. `rows` and `members` index the job's own tables."""

import numpy as np

from ccld_proto import tables as layout
from ccld_proto.tables import Rows

from ..state.accounts import TOTALS, KindSums, RankSums
from ..state.columns import Column
from ..state.job import Job
from .progress import counts

# Only a forged ring has larger values.
_LONGEST_S, _LARGEST_TOTAL = 86_400.0, 1e18


def apply_periods(job: Job, rows: Column, reported: Rows, now: float) -> Column:
    """Add ranks' periods to the job's time accounts. Return a mask of the periods that were not repeats."""
    starts_ns, ends_ns = counts(reported["start_ns"]), counts(reported["end_ns"])
    clock_s = (ends_ns - starts_ns) / 1e9
    new = job.accounts.are_new(rows, starts_ns, ends_ns) & (clock_s <= _LONGEST_S)
    if new.any():
        reported, clock_s = reported.compress(new), clock_s[new]
        idle_s = _bounded(reported["idle_s"], clock_s)
        unseen_s = clock_s * (reported["flags"] & layout.OVERLAP_UNSEEN != 0)
        sums = RankSums(clock_s, idle_s, _bounded(reported["hidden_s"], clock_s - idle_s), unseen_s, reported["steps"])
        job.accounts.add_periods(rows[new], sums, now, stepping=bool((reported["flags"] & layout.STEPPING).any()))
    return np.asarray(new)


def apply_totals(job: Job, members: Column, reported: Rows) -> None:
    totals = np.array([_bounded(reported[name], _LARGEST_TOTAL) for name in KindSums._fields[:TOTALS]])
    job.accounts.add_totals(job.member_table.communicator[members], reported["kind"], totals)


def apply_samples(job: Job, members: Column, reported: Rows) -> None:
    communicators, local_ranks = job.member_table.communicator[members], job.member_table.local_rank[members]
    seconds = (_bounded(reported[name], _LONGEST_S) for name in ("duration_s", "exposed_s"))
    values = np.array([reported["kind"], *seconds])
    job.accounts.samples.add(communicators, local_ranks, counts(reported["sequence"]), values)


def _bounded(values: Column, limit: Column | float) -> Column:
    """Clip values to the range from 0 to `limit`. NaN becomes 0."""
    return np.asarray(np.minimum(np.where(values > 0, values, 0).astype(np.float64), limit))
