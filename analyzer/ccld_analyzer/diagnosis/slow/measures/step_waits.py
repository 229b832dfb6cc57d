"""Checks that time in operations, whether waiting for a late rank or for a slow link, is part of the steps.

A background thread's collective, such as a saver's, can keep an operation running while the steps go on at full speed.
"""

import math
from dataclasses import replace

import numpy as np

from ....state.ranks import Communicator, Rank
from ....state.vitals import Pace
from .bottleneck import BOTTLENECK, BOTTLENECK_S, Bottleneck
from .lateness import Lateness
from .statistics import MIN_WINDOWS, covering, median
from .time_shares import busy_shares
from .view import View, columns, latest, operation_interval_s, usual_step

# A communicator is part of every step if it has at least this many operations a step.
_EVERY_STEP = 0.8
# Slow communication must add this share of step time. The steps vary by less on their own.
_MIN_GROWN = 0.02
# With no optimizer, slow transfers must last this many of a rank's longest waits between collectives.
WAITS_TO_LAST = 4


def peers_wait_in_steps(view: View, late: Lateness) -> bool:
    """Return whether the peers wait for about as long as the rank is late, in communicators that pace their steps."""
    assert late.communicator is not None
    if view.in_pipeline(late.rank):  # its sends and receives are in no communicator's totals
        return True
    span_s, members = late.excess.span_s, view.fresh_members(late.rank)
    pacing = [one for one in members if paces_steps(view, late.rank, one.communicator, span_s)]
    if not any(one.communicator.size >= late.communicator.size for one in pacing):
        pacing += [one for one in members if one.communicator is late.communicator and one not in pacing]
    # Ranks that do the same work make their communicators in the same order.
    matches = [rank.members.get(one.number) for rank in (late.rank, *late.peers) for one in pacing]
    rows = np.array([one.row if one and view.fresh[one.communicator.row] else -1 for one in matches], np.intp)
    shares = np.zeros((1 + len(late.peers), len(pacing)))
    shares.ravel()[rows >= 0] = busy_shares(view, rows[rows >= 0], span_s)
    return bool((median(shares[1:]) - shares[0]).clip(0).sum() >= late.cost / 3)


def borne_out(view: View, slow: Bottleneck | None) -> Bottleneck | None:
    """Return the bottleneck with the growth of the steps since it began, or None if they show that it costs nothing."""
    if slow is None or slow.communicator is None:
        return slow
    known: Bottleneck | None = view.memory.get(BOTTLENECK)
    rank, since = next(iter(slow.communicator.members.values())).rank, slow.start.since
    unmarked = slow.medium is None and not (known or rank.steps)  # one unlucky step may be all that has been seen
    if unmarked and view.now - since < WAITS_TO_LAST * longest_wait_s(rank):
        return None
    if pacing := paces_steps(view, rank, slow.communicator, BOTTLENECK_S):
        before_s = operation_interval_s(slow.communicator, -math.inf, since - 1)
        now_s = operation_interval_s(slow.communicator, since + 1, fewest=2)
    else:
        before_s, now_s = _mean_step_s(rank, -math.inf, since - 1), _mean_step_s(rank, since + 1, math.inf)
    before_s = known.before_s if known else before_s
    if not (before_s and now_s):
        # With no past, the time in transfers is the only measure. It will do if they are part of every step, and slow
        # beside others. A link that is slow only against its own past must have a past in the steps too.
        needs_past = not pacing or (slow.since_faster and slow.communicator.history.windows)
        return replace(slow, before_s=before_s) if known or not (before_s or needs_past) else None
    grown = 1 - before_s / now_s
    return replace(slow, before_s=before_s, grown=grown) if known or grown >= _MIN_GROWN else None


def longest_wait_s(rank: Rank) -> float:
    """Return the length of the rank's long windows, leaving out two that may hold a checkpoint or start-up."""
    lengths = (np.sort(latest(member.communicator).seconds) for member in rank.members.values())
    return max((float(seconds[-3]) for seconds in lengths if len(seconds) >= 3), default=0.0)


def _mean_step_s(rank: Rank, since: float, until: float) -> float | None:
    paces = columns(Pace, rank.paces.array())
    if len(inside := np.flatnonzero((since <= paces.at) & (paces.at <= until))) < MIN_WINDOWS - 1:
        return None
    first, last = inside[0], inside[-1]
    return float((paces.clock_s[last] - paces.clock_s[first]) / max(paces.steps[last] - paces.steps[first], 1))


def paces_steps(view: View, rank: Rank, communicator: Communicator, span_s: float) -> bool:
    """Return whether the communicator has operations in each of the rank's steps. With no optimizer, any may."""
    if (step := usual_step([rank], view.now - span_s) or usual_step([rank], -math.inf)) is None:
        return True
    if not communicator.history.windows:  # it only sends and receives, as in a pipeline
        return True
    windows = latest(communicator, covering(latest(communicator).seconds, span_s))
    return bool(median(windows.operations / np.maximum(windows.seconds, 1e-6)) * step.clock_s >= _EVERY_STEP)
