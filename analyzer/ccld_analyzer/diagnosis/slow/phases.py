"""Decides whether a rank's lateness may be only one phase of a pattern that has not repeated yet.

Within a long step, each rank may have the heavier part in turn. Sequence lengths may be drawn for many steps at once.
"""

import numpy as np

from .measures.comparison import compared_members, whole_steps
from .measures.lateness import Lateness
from .measures.statistics import MIN_WINDOWS, Shares, covering, lower_medians, median, sample
from .measures.step_waits import longest_wait_s
from .measures.view import View

# Lateness must last this long if other ranks were recently as late.
_IN_TURN_S = 15.0
_TURNS_REMEMBERED, _MIN_TURN, _TURNS_SHARE = 48, 0.08, 1 / 6
# With no optimizer to mark the steps, lateness must outlast half of a 30 s step, and this many of the longest waits
# between collectives. A forward pass is such a wait, and takes about a third of its step.
_STEPLESS_S, _LONGEST_WAITS = 16.0, 10
# On GPUs with several communicators and no optimizer, overlap is unknown and can look like this cost or lost time.
_STEPLESS_COST, _STEPLESS_LOST_S = 0.07, 1.5
# A kind of collective that leads this share of the windows is part of the job's pattern.
_PATTERN_SHARE = 0.15
# A rank's change must be this many deviations of the other ranks' changes.
_CHANGE_DEVIATIONS = 6
# A rank with this part of a straggler's lateness may be one too, so it is no measure of the healthy ranks.
AS_SLOW = 0.75
_MEMBERS_SAMPLED = 256


def is_stepless(late: Lateness) -> bool:
    windows = late.communicator.history.windows if late.communicator else None
    return bool(windows and not windows[-1].steps)


def may_be_a_phase(view: View, late: Lateness, span_s: float) -> bool:
    """Return whether lateness that has lasted `span_s` must last longer before it can count."""
    assert late.communicator is not None
    own = compared_members(late)[0]
    others = sample(np.delete(np.arange(late.communicator.size), own), _MEMBERS_SAMPLED)
    windows, idle_s, recent = whole_steps(late.communicator, np.append(own, others))
    if recent < MIN_WINDOWS:
        return True
    count, shares = covering(windows.seconds[-recent:], span_s), idle_s / np.maximum(windows.seconds, 1e-6)[:, None]
    above = shares - lower_medians(shares)
    lateness, earlier = float(above[-count:, 0].mean()), above[:-count]
    if not is_stepless(late):
        # Under overlap, whichever rank is the slowest in a step seems to take a turn.
        brief = span_s < _IN_TURN_S and not late.by_gap
        return brief and _took_turns(earlier[-_TURNS_REMEMBERED:, 1:], max(lateness / 2, _MIN_TURN))
    if span_s < max(_STEPLESS_S, shortest_pattern_s(late)):
        return True
    several = late.communicator.gpu_clock and len(view.fresh_members(late.rank)) > 1
    if several and late.cost < max(_STEPLESS_COST, _STEPLESS_LOST_S / span_s):
        return True
    return _lacks_a_kind(windows.kind, count) or _took_long_turns(earlier, lateness / 2) or _all_changed(above, count)


def shortest_pattern_s(late: Lateness) -> float:
    """Return how long a job with no optimizer must be watched to see a few of its steps."""
    return _LONGEST_WAITS * longest_wait_s(late.rank)


def _all_changed(above: Shares, count: int) -> bool:
    """Return whether the other members changed too when the first became late, as all do at a long step's start."""
    if len(above) - count < MIN_WINDOWS or above.shape[1] < 3:
        return False
    changes = median(above[-count:]) - median(above[-2 * count : -count])
    others = changes[1:][changes[1:] < AS_SLOW * changes[0]]
    few_as_slow = 2 * len(others) >= len(changes) and len(others) > 1
    return not (few_as_slow and changes[0] - others.mean() >= _CHANGE_DEVIATIONS * others.std(ddof=1))


def _took_turns(above: Shares, minimum: float) -> bool:
    return bool((above.max(axis=1, initial=0) >= minimum).sum() > max(_TURNS_SHARE * len(above), 2))


def _took_long_turns(above: Shares, minimum: float) -> bool:
    """Return whether ranks were often later than they usually are, for several windows in a row."""
    if len(above) < MIN_WINDOWS:
        return False
    above = above - np.minimum(np.sort(above, axis=0)[len(above) // 4].clip(0), median(above).clip(0))
    return _took_turns(np.minimum(np.minimum(above[2:], above[1:-1]), above[:-2]), minimum)


def _lacks_a_kind(kinds: Shares, count: int) -> bool:
    """Return whether the last `count` windows lack a kind of collective that the job often ran before."""
    earlier, counts = np.unique(kinds[:-count], return_counts=True)
    return not np.isin(earlier[counts >= max(_PATTERN_SHARE * len(kinds), MIN_WINDOWS)], kinds[-count:]).all()
