"""Late ranks in a job whose trainer plans uneven work: those that overrun their plans by more than their peers do.

A trainer's stopwatch runs only in a rank's passes. What the rank does between steps, such as waiting for its loader,
shows in how long it takes to get to the next one.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ...state.columns import Column
from ...state.overruns import PlannedStretch, Spent
from ...state.ranks import STALE_AFTER_S
from ._candidates import worth_testing
from ._lateness import Lateness, Overrun
from ._statistics import (
    FEWEST_STRETCHES,
    LEAST_SHARE,
    Excess,
    Shares,
    Suspicion,
    confirmed,
    covering,
    lower_median,
    persists,
    spread,
    suspicions,
)
from ._view import MOST_REWEIGHED, View, columns

# Healthy GPUs differ by up to about 3%, and a planner's rotation evens out its model's errors only nearly.
_LEAST_SLOWER = 0.08
# As a share of step time. Ranks' shards of the optimizer differ a little, and rank 0 logs.
_LEAST_OPENING_COST = 0.05
# Steps are noisy, so the end of an overrun is slow to show in a long test. It must hold in so many of the last too.
_STRETCHES_TO_RECOVER = 32
_PEERS_CONSULTED = 5
# With fewer ranks, their spread says nothing.
_RANKS_FOR_SPREAD = 16
# A rank that was found late before the first plan stays so until plans can tell.
_STRETCHES_TO_TAKE_OVER = 12


class _Past(NamedTuple):
    stretches: Any  # a PlannedStretch of arrays, oldest first
    spent: Spent


def find_overruns(view: View, excused: Column) -> list[Lateness]:
    """`excused` is a mask of the ranks whose lateness has been explained."""
    known, overruns = view.remembered[:MOST_REWEIGHED], view.job.plans.overruns
    found = [late for late in known if not late.plan and len(overruns.stretches) < _STRETCHES_TO_TAKE_OVER]
    known = [late for late in known if late.plan] if found else known
    if (past := _past(view)) is None or len(view.job.ranks) < 2:
        return found
    for opening, seconds in ((False, past.spent.over), (True, past.spent.opening)):
        table = seconds / past.stretches.seconds[:, None].astype(np.float32)
        alike = [late for late in known if bool(late.plan and late.plan.opening) == opening]
        excesses = _excesses(view, table, past.stretches.seconds, alike, excused | view.postponed)
        found += filter(None, (_weigh(view, past, table, excess, opening=opening) for excess in excesses))
    return found


def overrun_shares(view: View, ranks: Column, span_s: float) -> Shares:
    """The shares of time by which they have lately been later than planned; NaN where that is not known."""
    if (past := _past(view)) is None:
        return np.full(len(ranks), np.nan)
    count = covering(past.stretches.seconds, span_s)
    seconds = past.spent.over[-count:, ranks] + past.spent.opening[-count:, ranks]
    # Each is set against the other, so the difference between two ranks has their lateness twice.
    return np.asarray(np.maximum(seconds.sum(axis=0), 0) / past.stretches.seconds[-count:].sum())


def _past(view: View) -> _Past | None:
    if len(view.job.plans.overruns.stretches) < FEWEST_STRETCHES:
        return None
    stretches = columns(PlannedStretch, np.array(view.job.plans.overruns.stretches))
    if view.now - stretches.ended_at[-1] > STALE_AFTER_S + 2 * stretches.seconds[-FEWEST_STRETCHES:].max():
        return None
    return _Past(stretches, view.spent_on_plans)


def _excesses(view: View, table: Shares, seconds: Shares, known: list[Lateness], excused: Column) -> Iterator[Excess]:
    newest_first = np.ascontiguousarray(table[None, ::-1])  # or numpy would multiply it without BLAS
    found = suspicions(newest_first, seconds[None, ::-1], np.array([len(table)]), np.ones(1))
    chosen = worth_testing(view, found["column"], found["margin"], excused)
    tested = (confirmed(table, seconds, Suspicion(*one), len(view.job.ranks)) for one in found[chosen].tolist())
    excesses = {excess.column: excess for excess in tested if excess}
    yield from excesses.values()
    for late in (late for late in known if late.rank.row not in excesses):
        if excess := persists(
            table, late.excess._replace(column=late.rank.row), covering(seconds, view.now - late.since)
        ):
            yield excess


def _weigh(view: View, past: _Past, table: Shares, excess: Excess, *, opening: bool) -> Lateness | None:
    rank, count = view.job.rank_table.views[excess.column], excess.stretches
    known: Lateness | None = view.memory.get(("late", rank.number))
    stretches, ease = past.stretches, 0.5 if known else 1.0
    expected_s, over_s, lost_s, opening_s = (float(part[-count:, rank.row].sum()) for part in past.spent)
    span_s = float(stretches.seconds[-count:].sum())
    # One long pause is no lasting cost, and the test's share leaves it out.
    cost = min((opening_s if opening else min(over_s, lost_s)) / span_s, excess.share, 1.0)
    if cost < ease * (_LEAST_OPENING_COST if opening else LEAST_SHARE):
        return None
    margins_s = past.spent.over[-count:, rank.row] - ease * _LEAST_SLOWER * past.spent.expected[-count:, rank.row]
    if not opening and min(margins_s.sum(), margins_s[-_STRETCHES_TO_RECOVER:].sum()) < 0:
        return None
    means = table[-count:].mean(axis=0)
    above = means - lower_median(means)
    if not known and len(means) >= _RANKS_FOR_SPREAD and above[rank.row] < view.deviations_apart * spread(means):
        return None
    began_at = float(stretches.ended_at[-1]) - span_s
    return Lateness(
        rank=rank,
        communicator=None,
        peers=view.job.rank_table.at(excess.ordinary[:_PEERS_CONSULTED]),
        excess=excess,
        cost=cost,
        since=min(began_at, known.since) if known else began_at,
        anchor=known.anchor if known else f"plan:{stretches.first_step[-count]:.0f}:late",
        span_s=span_s,
        weighed_at=view.now,
        idle=((expected_s + over_s) / span_s, expected_s / span_s),
        # Where half of the ranks are slow, the other half may be fast.
        certain=len(means) == 2 or 2 * int((above >= above[rank.row] / 2).sum()) < len(means),
        plan=Overrun(opening, int(stretches.steps[-count:].sum()), opening_s, view.job.plans.overruns.factor),
    )
