"""Ranks that collect garbage in turn, so that all wait for each. Any one window would blame an arbitrary rank."""

import math
from typing import NamedTuple

import numpy as np

from ...schema.verdicts import Remedy, Severity, Verdict
from ...state.columns import Column, distinct
from ...state.ranks import STALE_AFTER_S, Rank
from ...state.vitals import MAX_READINGS, Usage
from ..finding import Finding
from ..wording import listed
from ._lateness import Lateness
from ._statistics import lower_medians
from ._view import View, columns, latest

KEY = "gc"
_LASTING_S, _LASTING_STEPS = 8.0, 8
_FEWEST_PAUSES = 4
_LEAST_COST = 0.03
# A collection is a pause from this share of a step. The young generations' take less, and all ranks have them.
_PAUSE_SHARE, _LEAST_PAUSE_S = 0.1, 0.02
# A lull of so many mean intervals parts one spell of pauses from another.
_LULL = 6
_PAUSES_CHECKED = 8
_FEW_MEMBERS = 16


class _Pauses(NamedTuple):
    """Oldest first."""

    at: Column
    seconds: Column
    ranks: Column


def find_collections(view: View, collecting: list[Lateness]) -> Finding | None:
    """`collecting` are late ranks whose lateness their collections explain."""
    step_s, ease = _step_s(view), 0.5 if KEY in view.memory else 1.0
    pauses = _latest_spell(view, max(_PAUSE_SHARE * step_s, _LEAST_PAUSE_S))
    if (count := len(pauses.at)) >= _FEWEST_PAUSES:
        span_s, total_s = view.now - float(pauses.at[0]) + max(step_s, 1), float(pauses.seconds.sum())
        # Pauses that fall in one step are waited for together.
        each_step = count * step_s / span_s
        cost = min(total_s / span_s * (-math.expm1(-each_step) / each_step if each_step > 1 else 1), 0.99)
        checked = range(0, count, math.ceil(count / _PAUSES_CHECKED))
        lasting = span_s >= max(_LASTING_S, _LASTING_STEPS * step_s) * ease
        if (
            lasting
            and cost >= _LEAST_COST * ease
            and 2 * sum(_kept_others(view, *(part[place] for part in pauses)) for place in checked) >= len(checked)
        ):
            return _finding(view, set(view.job.rank_table.at(distinct(pauses.ranks))), span_s, total_s, cost)
    if late := max(collecting, key=lambda late: late.cost, default=None):
        total_s = late.excess_delays(view)[0] * late.span_s
        return _finding(view, {one.rank for one in collecting}, late.span_s, total_s, late.cost)
    return None


def _step_s(view: View) -> float:
    """In a job that steps no optimizer, the time between operations."""
    if not view.comparable.any():
        return 0.0
    stretches = latest(view.job.communicator_table.views[view.comparable.argmax()], 9)
    each_s = np.sort(stretches.seconds / np.where(stretches.steps, stretches.steps, stretches.operations))
    return float(each_s[len(each_s) // 2])


def _latest_spell(view: View, least_s: float) -> _Pauses:
    series = view.job.rank_table.usage
    usage = columns(Usage, series.values[:, : len(series) * view.alike.any()])
    # In the order of the rings, where the oldest reading follows the newest and so shows no growth.
    totals_s = np.concatenate([usage.collection_s[-1:], usage.collection_s])
    places, ranks = np.divmod((totals_s[1:] - totals_s[:-1] >= least_s).ravel().nonzero()[0], len(series))
    real = np.where(places, places, MAX_READINGS) < series.count[ranks]
    if not real.any():
        return _Pauses(*np.empty((3, 0)))
    order = real.nonzero()[0][np.lexsort((ranks[real], usage.at[places[real], ranks[real]]))]
    places, ranks = places[order], ranks[order]
    moments = np.append(usage.at[places, ranks], view.now)
    lull_s = max(_LULL * (moments[-1] - moments[0]) / len(moments), STALE_AFTER_S, least_s / _PAUSE_SHARE * 3)
    first = (moments[1:] - moments[:-1] > lull_s).nonzero()[0].max(initial=-1) + 1
    places, ranks = places[first:], ranks[first:]
    return _Pauses(moments[first:-1], totals_s[places + 1, ranks] - totals_s[places, ranks], ranks)


def _kept_others(view: View, at: float, seconds: float, rank: int) -> bool:
    """A pause made the rank late. It does not where all collect at once, or while the GPU has work queued."""
    for member in view.job.rank_table.views[rank].members.values():
        if view.alike[(communicator := member.communicator).row]:
            stretches = latest(communicator)
            near = np.abs(stretches.ended_at - at) <= stretches.seconds + 1
            idle = communicator.history.idle[near]
            # A few members may all have had their turn within the stretch.
            in_turn_s = stretches.uneven_s[near] * (communicator.size <= _FEW_MEMBERS)
            if (np.maximum(idle[:, member.local_rank] - lower_medians(idle)[:, 0], in_turn_s) >= seconds / 3).any():
                return True
    return False


def _finding(view: View, ranks: set[Rank], span_s: float, total_s: float, cost: float) -> Finding:
    first = min(ranks, key=lambda rank: rank.number)
    since, anchor = view.memory.get(KEY) or (view.now - span_s, f"gc:{first.number}:{first.operations}")
    return Finding(
        verdict=Verdict.GC,
        severity=Severity.INFO,
        remedy=Remedy.FIX_CODE,
        anchor=anchor,
        since=since,
        slowdown=round(cost, 3),
        memory={KEY: (since, anchor)},
        summary=f"Python's garbage collector stops one rank at a time while the others wait, which costs {cost:.0%} of "
        "step time. No host is at fault.",
        evidence=(f"In the last {span_s:.0f} s, {listed(ranks)} spent {total_s:.1f} s in long collections.",),
        path=(
            f"Do long garbage collections recur? Yes: they take {total_s / span_s:.0%} of the time in all.",
            "Is a rank late for its peers while it collects? Yes.",
        ),
        action="Call gc.disable(), and gc.collect() at the same step on every rank; or gc.freeze() after start-up.",
    )
