"""Applies the tables that say where ranks' time went. Ranks and members are by row."""

import numpy as np

from ccld_proto import tables as layout
from ccld_proto.tables import Rows

from ..state.accounts import TOTALS, KindSums, RankSums
from ..state.columns import Column
from ..state.job import Job
from .progress import counts

# Only a forged ring has more.
_LONGEST_S, _LARGEST_TOTAL = 86_400.0, 1e18


def apply_periods(job: Job, rows: Column, told: Rows, now: float) -> Column:
    """Returns which of them were news."""
    starts_ns, ends_ns = counts(told["start_ns"]), counts(told["end_ns"])
    clock_s = (ends_ns - starts_ns) / 1e9
    new = job.accounts.are_new(rows, starts_ns, ends_ns) & (clock_s <= _LONGEST_S)
    if new.any():
        told, clock_s = told.compress(new), clock_s[new]
        idle_s = _bounded(told["idle_s"], clock_s)
        unseen_s = clock_s * (told["flags"] & layout.OVERLAP_UNSEEN != 0)
        sums = RankSums(clock_s, idle_s, _bounded(told["hidden_s"], clock_s - idle_s), unseen_s, told["steps"])
        job.accounts.add_periods(rows[new], sums, now, stepping=bool((told["flags"] & layout.STEPPING).any()))
    return np.asarray(new)


def apply_totals(job: Job, members: Column, told: Rows) -> None:
    totals = np.array([_bounded(told[name], _LARGEST_TOTAL) for name in KindSums._fields[:TOTALS]])
    job.accounts.add_totals(job.member_table.communicator[members], told["kind"], totals)


def apply_samples(job: Job, members: Column, told: Rows) -> None:
    table = job.member_table
    values = np.array([told["kind"], *(_bounded(told[name], _LONGEST_S) for name in ("duration_s", "exposed_s"))])
    job.accounts.samples.add(table.communicator[members], table.local_rank[members], counts(told["sequence"]), values)


def _bounded(values: Column, most: Column | float) -> Column:
    """Not a number counts as none."""
    return np.asarray(np.minimum(np.where(values > 0, values, 0).astype(np.float64), most))
