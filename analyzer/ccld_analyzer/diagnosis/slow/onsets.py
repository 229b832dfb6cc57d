"""Decides whether a late rank has become slower than its own past, and whether the job's steps bear that out.

Its lateness must have grown because its own work grew. It also grows when the batch shrinks beside a fixed chore, when
its peers warm up, or when they wait on another thread. Then the peers have changed, or the steps are no longer.
"""

import math
from dataclasses import replace

from .measures.comparison import Comparison, compare
from .measures.excess import LASTING_S
from .measures.lateness import MIN_SLOWER, Grounds, Lateness, Reason
from .measures.rise import MIN_PAST, Rise, find_rise, growth, level
from .measures.statistics import median
from .measures.view import Start, View

# The past just before an onset, in windows. A change of batch size before then does not matter.
_JUST_BEFORE = 24
# The peers' work, or the count of operations, is unchanged within this share.
UNCHANGED = 0.1
# The steps must grow by this much. Beside a naturally slow rank, a 5% straggler adds little. Under overlap, a far
# smaller change can make a rank the slowest and so multiply its time outside operations.
_MIN_LONGER, _MIN_LONGER_UNDER_OVERLAP = 0.0075, 0.015
# Under overlap, a rank that is this late already sets the pace. A larger batch then looks like its fault, but
# lengthens the steps by more than the second share.
_SETS_THE_PACE, _LARGER_BATCH = 0.15, 0.2
# So does a larger batch beside any rank whose lateness costs less than this part of the steps' growth.
_EXPLAINED = 0.25
# Chance may pass for an onset in about one of this many jobs, for each rank that is always a little late.
_JOBS = 100
# It is tried once in about this many windows, for which the level is the same.
_WINDOWS_PER_TRY = 4
_RECENT = 32


def find_onset(view: View, late: Lateness) -> tuple[Grounds, float] | None:
    """Return the grounds that an onset gives, and how many seconds ago it was."""
    assert late.communicator is not None
    history = late.communicator.history
    # In a job whose ranks differ, many are late enough to be tried in each review.
    tries = _JOBS * len(view.job.ranks) * max(history.cohort.windows.count.item(history.row) / _WINDOWS_PER_TRY, 1)
    for by_gap in (False, True)[: 1 + late.overlapped]:
        series = compare(view, late, by_gap=by_gap)
        rise = find_rise(series.slower, series.recent - 1, MIN_SLOWER, tries)
        span_s = float(series.seconds[-rise.entries :].sum()) if rise else 0.0
        if rise and span_s >= LASTING_S and (grounds := _grounds(view, late, series, rise)):
            # If the rank was late before too, its lateness has an earlier start than its fault.
            start = Start(view.now - span_s, f"{late.start.anchor}:onset")
            earlier = late.excess.span_s > 1.25 * span_s + 1
            return grounds._replace(by_gap=by_gap, start=start if earlier else None), span_s
    return None


def cost_shown(view: View, late: Lateness, grounds: Grounds) -> float | None:
    """Return the most that an onset can cost by the steps' growth, or None if the job has changed since."""
    series, span_s = compare(view, late, by_gap=late.overlapped), view.now - (grounds.start or late.start).since
    if grounds.before is None or not (count := min(series.covering(span_s), _RECENT)):
        return None
    step_s, peers_s = grounds.before
    if late.overlapped:
        now = level(series.step_s[-count:] / step_s)
    elif abs(math.log(max(median(series.peers_s[-count:]), 1e-9) / peers_s)) <= UNCHANGED:
        # What slows all ranks alike is no part of the cost.
        now = level(series.step_s[-count:] / series.peers_s[-count:].clip(1e-9) * peers_s / step_s)
    else:
        return None
    return 1 - 1 / (now.mean + now.error) if now.mean >= 1 + _MIN_LONGER / 2 else None


def _grounds(view: View, late: Lateness, series: Comparison, rise: Rise) -> Grounds | None:
    own = growth(*(series.own_s[part] for part in _around(rise.entries)))
    count, timed = rise.entries, compare(view, late, by_gap=True) if late.overlapped else series
    # Windows begin and end at any point of a step, so the totals of whole steps are better where they reach back.
    if (readings := timed.covering(float(series.seconds[-count:].sum()))) + MIN_PAST <= timed.recent:
        series, count = timed, readings
    before, after = _around(count)
    peers, steps, operations = (
        growth(part[before], part[after]) for part in (series.peers_s, series.step_s, series.operations)
    )
    grown = math.log1p(rise.after - rise.before)
    if own.mean + 2 * own.error < min(grown / 2, UNCHANGED) or abs(operations.mean) - 2 * operations.error > UNCHANGED:
        return None
    if late.overlapped:
        longer = steps.mean
        if longer < max(_MIN_LONGER_UNDER_OVERLAP, 2 * steps.error) or peers.mean - peers.error > longer / 2:
            return None
        if longer > _LARGER_BATCH and (rise.before >= _SETS_THE_PACE or late.cost < longer * _EXPLAINED):
            return None
    else:
        relative = series.step_s / series.peers_s.clip(1e-9)
        longer = math.log(level(relative[after]).mean / level(relative[before]).mean)
        if longer < _MIN_LONGER or abs(peers.mean) - 2 * peers.error > UNCHANGED:
            return None
    floor = rise.before + max(0.6 * MIN_SLOWER, (rise.after - rise.before) / 3 * late.overlapped)
    usual = float(median(series.step_s[before])), max(float(median(series.peers_s[before])), 1e-9)
    answer = f"it has become slower than it was, and the steps are {math.expm1(longer):.0%} longer since"
    return Grounds(Reason.ONSET, answer, replace(late, grounds=None), floor=floor, before=usual)


def _around(count: int) -> tuple[slice, slice]:
    """Return the entries just before an onset that was `count` entries ago, and those since."""
    return slice(-count - _JUST_BEFORE, -count), slice(-count, None)
