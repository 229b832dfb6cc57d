"""Ranks that collect garbage in turn, so that all wait for each. Any one window would blame an arbitrary rank."""

import itertools
import math
from typing import NamedTuple

from ...state._job import STALE_AFTER_S, Rank
from .._finding import Finding, listed
from ._lateness import Lateness
from ._statistics import lower_median
from ._view import View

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


class _Pause(NamedTuple):
    at: float
    seconds: float
    rank: Rank


def find_collections(view: View, collecting: list[Lateness]) -> Finding | None:
    """`collecting` are late ranks whose lateness their collections explain."""
    step_s, ease = _step_s(view), 0.5 if KEY in view.memory else 1.0
    pauses = _latest_spell(view, max(_PAUSE_SHARE * step_s, _LEAST_PAUSE_S))
    if len(pauses) >= _FEWEST_PAUSES:
        span_s, total_s = view.now - pauses[0].at + max(step_s, 1), sum(pause.seconds for pause in pauses)
        # Pauses that fall in one step are waited for together.
        each_step = len(pauses) * step_s / span_s
        cost = min(total_s / span_s * (-math.expm1(-each_step) / each_step if each_step > 1 else 1), 0.99)
        checked = pauses[:: math.ceil(len(pauses) / _PAUSES_CHECKED)]
        lasting = span_s >= max(_LASTING_S, _LASTING_STEPS * step_s) * ease
        if (
            lasting
            and cost >= _LEAST_COST * ease
            and 2 * sum(_kept_others(view, one) for one in checked) >= len(checked)
        ):
            return _finding(view, {pause.rank for pause in pauses}, span_s, total_s, cost)
    if late := max(collecting, key=lambda late: late.cost, default=None):
        total_s = late.excess_delays()[0] * late.span_s
        return _finding(view, {one.rank for one in collecting}, late.span_s, total_s, late.cost)
    return None


def _step_s(view: View) -> float:
    """In a job that steps no optimizer, the time between operations."""
    for communicator in (one for one in view.alike if one in view.fresh):
        stretches = list(communicator.history.stretches)[-9:]
        return sorted(one.seconds / (one.steps or one.operations) for one in stretches)[len(stretches) // 2]
    return 0.0


def _latest_spell(view: View, least_s: float) -> list[_Pause]:
    pauses: list[_Pause] = []
    for rank in view.job.ranks.values() if view.alike else ():
        usage = rank.vitals.usage
        if usage and usage[-1].collection_s - usage[0].collection_s >= least_s:
            grown = ((last.at, last.collection_s - first.collection_s) for first, last in itertools.pairwise(usage))
            pauses += (_Pause(at, seconds, rank) for at, seconds in grown if seconds >= least_s)
    pauses.sort(key=lambda pause: pause.at)
    moments = [*(pause.at for pause in pauses), view.now]
    lull_s = max(_LULL * (moments[-1] - moments[0]) / len(moments), STALE_AFTER_S, least_s / _PAUSE_SHARE * 3)
    lulls = (place + 1 for place in range(len(pauses)) if moments[place + 1] - moments[place] > lull_s)
    return pauses[max(lulls, default=0) :]


def _kept_others(view: View, pause: _Pause) -> bool:
    """It made the rank late. It does not where all collect at once, or while the GPU has work queued."""
    for member in pause.rank.members.values():
        history = member.communicator.history
        for place, stretch in enumerate(history.stretches if member.communicator in view.alike else ()):
            if abs(stretch.ended_at - pause.at) <= stretch.seconds + 1:
                idle = history.idle[place]
                # A few members may all have had their turn within the stretch.
                in_turn_s = stretch.uneven_s * (len(idle) <= _FEW_MEMBERS)
                if max(idle[member.local_rank] - lower_median(idle), in_turn_s) >= pause.seconds / 3:
                    return True
    return False


def _finding(view: View, ranks: set[Rank], span_s: float, total_s: float, cost: float) -> Finding:
    first = min(ranks, key=lambda rank: rank.number)
    since, anchor = view.memory.get(KEY) or (view.now - span_s, f"gc:{first.number}:{first.operations}")
    return Finding(
        kind="computation_slow",
        cause="gc",
        severity="info",
        remedy="fix_code",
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
