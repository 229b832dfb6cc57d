"""The rule for jobs whose trainer plans uneven work: a rank is late if it exceeds its plans by more than its peers.

The trainer times only a rank's passes. Time between steps, such as a wait for the loader, is compared as step setup.
"""

from typing import Any

import numpy as np

from ...state.columns import Column
from ...state.overruns import PlannedWindow
from ...state.ranks import STALE_AFTER_S
from .measures.candidates import worth_testing
from .measures.excess import MIN_SHARE, Excess, excesses, screen_one
from .measures.lateness import MIN_SLOWER, Grounds, Lateness, Overrun, Reason, earliest, open_lateness
from .measures.rise import find_rise
from .measures.statistics import MIN_WINDOWS, Shares, covering, lower_median, spread
from .measures.view import MAX_REASSESSED, Start, View, columns

# Healthy GPUs differ by up to about 3%, and rotating the work does not quite cancel the cost model's errors.
_MIN_SLOWER = 0.08
# As a share of step time. Ranks' shards of the optimizer differ a little, and rank 0 logs.
_MIN_SETUP_COST = 0.05
# Steps are noisy, so a long test is slow to show a recovery. An overrun must also hold in this many recent windows.
_WINDOWS_TO_RECOVER = 32
_PEERS_SAMPLED = 5
# The spread of fewer ranks than this means nothing.
_RANKS_FOR_SPREAD = 16
# A rank that was late before the first plan stays late until plans cover this many windows.
_WINDOWS_TO_TAKE_OVER = 12
# Chance passes for the onset of a slow setup less than once in this many tries, for each rank.
_TRIES = 1e4


def find_slower_than_planned(view: View, explained: Column) -> list[Lateness]:
    """Return the ranks that exceed their plans. `explained` is a mask of ranks that need no test."""
    known, overruns = view.remembered[:MAX_REASSESSED], view.job.plans.overruns
    found = [late for late in known if not late.plan and len(overruns.windows) < _WINDOWS_TO_TAKE_OVER]
    known = [late for late in known if late.plan] if found else known
    if (windows := _recent_windows(view)) is None or len(view.job.ranks) < 2:
        return found
    seconds, spent = windows.seconds, view.spent_on_plans
    for in_setup, extra_s in ((False, spent.over), (True, spent.opening)):
        table = extra_s / seconds[:, None].astype(np.float32)
        new = screen_one(table, seconds)
        new = new[worth_testing(view, new["column"], new["margin"], explained | view.postponed)]
        earlier = [
            (late.excess._replace(column=late.rank.row), covering(seconds, view.now - late.start.since))
            for late in known
            if bool(late.plan and late.plan.in_setup) == in_setup
        ]
        for excess in excesses(table, seconds, len(view.job.ranks), new.tolist(), earlier):
            found += filter(None, [_assess(view, windows, table, excess, in_setup=in_setup)])
    return found


def overrun_shares(view: View, ranks: Column, span_s: float) -> Shares:
    """Return the share of the last `span_s` by which each rank exceeded its plans, or NaN if that is unknown."""
    if (windows := _recent_windows(view)) is None:
        return np.full(len(ranks), np.nan)
    count, spent = covering(windows.seconds, span_s), view.spent_on_plans
    seconds = spent.over[-count:, ranks] + spent.opening[-count:, ranks]
    # Ranks are measured against each other, so without the floor at 0 their difference would count lateness twice.
    return np.asarray(np.maximum(seconds.sum(axis=0), 0) / windows.seconds[-count:].sum())


def _recent_windows(view: View) -> Any:
    """Return a PlannedWindow of arrays, oldest first, or None if the windows are too few or too old."""
    if len(view.job.plans.overruns.windows) < MIN_WINDOWS:
        return None
    windows = columns(PlannedWindow, np.array(view.job.plans.overruns.windows))
    stale = view.now - windows.ended_at[-1] > STALE_AFTER_S + 2 * windows.seconds[-MIN_WINDOWS:].max()
    return None if stale else windows


def _assess(view: View, windows: Any, table: Shares, excess: Excess, *, in_setup: bool) -> Lateness | None:
    rank, count = view.job.rank_table.views[excess.column], excess.windows
    known, span_s, spent = open_lateness(view, rank), excess.span_s, view.spent_on_plans
    relax = 0.5 if known else 1.0
    expected_s, over_s, lost_s, setup_s = (float(part[-count:, rank.row].sum()) for part in spent)
    # One long pause is not a lasting cost. `excess.share` leaves it out.
    cost = min((setup_s if in_setup else min(over_s, lost_s)) / span_s, excess.share, 1.0)
    if cost < relax * (_MIN_SETUP_COST if in_setup else MIN_SHARE):
        return None
    margins_s = spent.over[-count:, rank.row] - relax * _MIN_SLOWER * spent.expected[-count:, rank.row]
    if not in_setup and min(margins_s.sum(), margins_s[-_WINDOWS_TO_RECOVER:].sum()) < 0:
        return None
    means = table[-count:].mean(axis=0)
    above = means - lower_median(means)
    if not known and len(means) >= _RANKS_FOR_SPREAD and above[rank.row] < view.outlier_deviations * spread(means):
        return None
    if not (
        grounds := known.grounds
        if known and known.grounds
        else _grounds(view, table[:, rank.row], cost, in_setup=in_setup)
    ):
        return None
    start = Start(float(windows.ended_at[-1]) - span_s, f"plan:{windows.first_step[-count]:.0f}:late")
    return Lateness(
        rank=rank,
        peers=view.job.rank_table.at(excess.typical[:_PEERS_SAMPLED]),
        excess=excess,
        cost=cost,
        start=earliest(start, known),
        assessed_at=view.now,
        idle=((expected_s + over_s) / span_s, expected_s / span_s),
        # If half of the ranks look slow, the other half may just be fast.
        certain=len(means) == 2 or 2 * int((above >= above[rank.row] / 2).sum()) < len(means),
        grounds=grounds,
        plan=Overrun(in_setup, int(windows.steps[-count:].sum()), setup_s, view.job.plans.overruns.factor),
    )


def _grounds(view: View, shares: Shares, cost: float, *, in_setup: bool) -> Grounds | None:
    """Return why an overrun is a fault. A setup that was always a little longer is a chore, such as logging."""
    if not in_setup or cost >= _MIN_SLOWER:
        return Grounds(Reason.SIZE, "it is slower than healthy ranks differ by")
    rise = find_rise(shares, len(shares), MIN_SLOWER, _TRIES * len(view.job.ranks))
    return Grounds(Reason.ONSET, "it has become slower than it was") if rise else None
