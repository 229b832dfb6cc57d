"""The rule for ranks that collect garbage at different times, so that all ranks wait for each collection."""

import math
from typing import NamedTuple

import numpy as np

from ...schema.verdicts import Verdict
from ...state.columns import Column, distinct
from ...state.history import MAX_WINDOWS
from ...state.ranks import STALE_AFTER_S, Rank
from ...state.vitals import MAX_READINGS, MIN_GAP_S, Usage
from ..finding import Finding
from ..wording import listed
from .measures.lateness import Lateness
from .measures.statistics import lower_medians
from .measures.view import Start, View, columns, latest
from .slowdown import advice, which_costs

KEY = "gc"
_LASTING_S, _LASTING_STEPS = 8.0, 8
_MIN_PAUSES = 4
_MIN_COST = 0.03
# A collection counts as a pause from this share of a step. Young generations take less, and run on all ranks.
_PAUSE_SHARE, _MIN_PAUSE_S = 0.1, 0.02
# A gap of this many mean intervals separates one series of pauses from the next.
_GAP_INTERVALS = 6
_PAUSES_CHECKED = 8
_FEW_MEMBERS = 16


class _Pauses(NamedTuple):
    """Long garbage collections, oldest first."""

    at: Column
    seconds: Column
    ranks: Column


def find_gc_pauses(view: View, collecting: list[Lateness]) -> Finding | None:
    """Return advice if garbage collection slows the job. `collecting` are the late ranks that it already explains."""
    step_s, relax = _step_s(view), view.relax(KEY)
    pauses = _latest_series(view, max(_PAUSE_SHARE * step_s, _MIN_PAUSE_S))
    if (count := len(pauses.at)) >= _MIN_PAUSES and _keep_coming(view, pauses.at, step_s):
        span_s, total_s = view.now - float(pauses.at[0]) + max(step_s, 1), float(pauses.seconds.sum())
        # Pauses in the same step overlap, so the other ranks wait for them only once.
        each_step = count * step_s / span_s
        cost = min(total_s / span_s * (-math.expm1(-each_step) / each_step if each_step > 1 else 1), 0.99)
        checked = range(0, count, math.ceil(count / _PAUSES_CHECKED))
        delaying = (_delayed_others(view, *(part[place] for part in pauses)) for place in checked)
        lasting = span_s >= max(_LASTING_S, _LASTING_STEPS * step_s) * relax
        if lasting and cost >= _MIN_COST * relax and 2 * sum(delaying) >= len(checked):
            return _finding(view, set(view.job.rank_table.at(distinct(pauses.ranks))), span_s, total_s, cost)
    if late := max(collecting, key=lambda late: late.cost, default=None):
        total_s = late.extra_delays(view)[0] * late.excess.span_s
        return _finding(view, {one.rank for one in collecting}, late.excess.span_s, total_s, late.cost)
    return None


def _keep_coming(view: View, moments: Column, step_s: float) -> bool:
    """Return whether pauses have come at several times, and still come. Start-up brings one on each rank at once."""
    apart_s = np.diff(moments)
    apart_s = apart_s[apart_s >= max(step_s / 2, MIN_GAP_S)]
    if len(apart_s) + 1 < _MIN_PAUSES:
        return False
    return bool(view.now - moments[-1] <= STALE_AFTER_S + 2 * max(apart_s.max(), step_s))


def _step_s(view: View) -> float:
    """Return the job's median step time, or the time between operations if it has no optimizer."""
    if not view.comparable.any():
        return 0.0
    windows = latest(view.job.communicator_table.views[view.comparable.argmax()], 9)
    each_s = np.sort(windows.seconds / np.where(windows.steps, windows.steps, windows.operations))
    return float(each_s[len(each_s) // 2])


def _training_since(view: View) -> float:
    """Return when the job's first steps were over. Imports and compilation collect much garbage, but only once."""
    if not view.comparable.any():
        return -math.inf
    windows = latest(view.job.communicator_table.views[view.comparable.argmax()])
    return (
        -math.inf if len(windows.steps) == MAX_WINDOWS else float(windows.ended_at[windows.steps.astype(bool).argmax()])
    )


def _latest_series(view: View, min_s: float) -> _Pauses:
    series = view.job.rank_table.usage
    usage = columns(Usage, series.values[:, : len(series) * view.same_work.any()])
    # Readings are in ring order. The oldest follows the newest, so that pair shows no growth.
    totals_s = np.concatenate([usage.collection_s[-1:], usage.collection_s])
    places, ranks = np.divmod((totals_s[1:] - totals_s[:-1] >= min_s).ravel().nonzero()[0], len(series))
    real = np.where(places, places, MAX_READINGS) < series.count[ranks]
    real &= usage.at[places, ranks] > _training_since(view)
    if not real.any():
        return _Pauses(*np.empty((3, 0)))
    order = real.nonzero()[0][np.lexsort((ranks[real], usage.at[places[real], ranks[real]]))]
    places, ranks = places[order], ranks[order]
    moments = np.append(usage.at[places, ranks], view.now)
    gap_s = max(_GAP_INTERVALS * (moments[-1] - moments[0]) / len(moments), STALE_AFTER_S, min_s / _PAUSE_SHARE * 3)
    first = (moments[1:] - moments[:-1] > gap_s).nonzero()[0].max(initial=-1) + 1
    places, ranks = places[first:], ranks[first:]
    return _Pauses(moments[first:-1], totals_s[places + 1, ranks] - totals_s[places, ranks], ranks)


def _delayed_others(view: View, at: float, seconds: float, rank: int) -> bool:
    """Return whether a pause made its rank late. It does not if all ranks pause, or the GPU has work queued."""
    for member in view.job.rank_table.views[rank].members.values():
        if view.same_work[(communicator := member.communicator).row]:
            windows = latest(communicator)
            near = np.abs(windows.ended_at - at) <= windows.seconds + 1
            idle = communicator.history.idle[near]
            # In a small communicator, every member may have paused within the same window.
            in_turn_s = windows.uneven_s[near] * (communicator.size <= _FEW_MEMBERS)
            if (np.maximum(idle[:, member.local_rank] - lower_medians(idle)[:, 0], in_turn_s) >= seconds / 3).any():
                return True
    return False


def _finding(view: View, ranks: set[Rank], span_s: float, total_s: float, cost: float) -> Finding:
    first = min(ranks, key=lambda rank: rank.number)
    start = view.memory.get(KEY) or Start(view.now - span_s, f"gc:{first.number}:{first.operations}")
    return advice(
        Verdict.GC,
        start,
        cost,
        memory={KEY: start},
        summary=f"Python's garbage collector stops one rank at a time while the others wait, {which_costs(cost)}. "
        "No host is at fault.",
        evidence=(f"In the last {span_s:.0f} s, {listed(ranks)} spent {total_s:.1f} s in long garbage collections.",),
        path=(
            f"Do long garbage collections keep happening? Yes: together they take {total_s / span_s:.0%} of the time.",
            "Do the other ranks wait for a rank while it collects? Yes.",
        ),
        action="Call gc.disable(), then gc.collect() at the same step on all ranks. Or call gc.freeze() after setup.",
    )
