"""Judges late ranks in a job whose steps are unmarked: it has no optimizer, and unlike collectives make up each step.

Nothing then shows where a step begins, and overlap can make a rank that is 1% slower look several times as slow. Only
a clear growth of the time that the collectives take to come round proves a fault.
"""

from dataclasses import replace

import numpy as np

from .measures.lateness import MIN_SLOWER, Grounds, Lateness, Reason
from .measures.statistics import MIN_WINDOWS, spread
from .measures.time_split import split_time
from .measures.view import View, latest
from .phases import is_stepless, shortest_pattern_s

# If the gaps before all collectives are alike, each collective is a step. This is the least likeness, of at most 1.
_ALIKE = 0.92
# Agents may show that ranks compute for less than this share of their time in operations.
_HIDDEN = 0.1
# The time between collectives must grow by this share, and the rank's lateness by this factor.
_MIN_GROWN, _LATER = 0.08, 3
# If collectives came at a steady rate before, this much less will do, at this many deviations of that rate.
_MIN_GROWN_IF_STEADY, _DEVIATIONS = 0.03, 2.0


def has_unmarked_steps(view: View, late: Lateness) -> bool:
    """Return whether the job has no optimizer, and may compute during its collectives."""
    assert late.communicator is not None
    if not is_stepless(late):
        return False
    if (split := split_time(view.job)) and split.sees_overlap:
        return bool(split.ranks.hidden_s.sum() > _HIDDEN * split.ranks.waited_s.sum())
    windows = latest(late.communicator, late.excess.windows)
    gaps_s = late.communicator.history.idle[-late.excess.windows :].max(axis=1).sum()
    alike = gaps_s**2 >= _ALIKE * windows.gap_squares.sum() * windows.operations.sum()
    return not alike or len(view.fresh_members(late.rank)) > 1


def find_unmarked_onset(late: Lateness) -> Grounds | None:
    """Return grounds if the collectives have come round clearly more slowly since the rank became late."""
    assert late.communicator is not None
    windows, count = latest(late.communicator), late.excess.windows
    before, after = slice(-count), slice(-count, None)
    if len(windows.seconds) - count < MIN_WINDOWS or windows.seconds[before].sum() < shortest_pattern_s(late):
        return None
    idle_s = late.communicator.history.idle[:]
    own_s, peers_s = idle_s[:, late.excess.column], idle_s[:, late.excess.typical].mean(axis=1)
    (step_s, own, peers), (step_now_s, own_now, peers_now) = (
        [float(series[part].sum() / windows.operations[part].sum()) for series in (windows.seconds, own_s, peers_s)]
        for part in (before, after)
    )
    grown = 1 - step_s / step_now_s
    noise = spread(np.log(np.maximum(windows.seconds / windows.operations, 1e-9))[before])
    least = min(max(_DEVIATIONS * noise, _MIN_GROWN_IF_STEADY), _MIN_GROWN)
    if grown < least or peers_now > peers * (1 + grown / 2) or own_now - peers_now < _LATER * (own - peers):
        return None
    answer = f"it has become slower than it was, and its collectives come {step_now_s / step_s - 1:.0%} further apart"
    basis = replace(late, cost=min(late.cost, grown))
    return Grounds(Reason.ONSET, answer, basis, floor=MIN_SLOWER / 2, before=(step_s, max(peers, 1e-9)))
