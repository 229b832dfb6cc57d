"""Checks that the time which a late rank's peers spend in operations is part of their steps.

A background thread's collective, such as a saver's, can keep an operation running while the steps go on at full speed.
"""

import math

import numpy as np

from ....state.ranks import Communicator, Rank
from .lateness import Lateness
from .statistics import covering, median
from .time_shares import busy_shares
from .view import View, latest, usual_step

# A communicator is part of every step if it has at least this many operations a step.
_EVERY_STEP = 0.8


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


def paces_steps(view: View, rank: Rank, communicator: Communicator, span_s: float) -> bool:
    """Return whether the communicator has operations in each of the rank's steps. With no optimizer, any may."""
    if (step := usual_step([rank], view.now - span_s) or usual_step([rank], -math.inf)) is None:
        return True
    windows = latest(communicator, covering(latest(communicator).seconds, span_s))
    return bool(median(windows.operations / np.maximum(windows.seconds, 1e-6)) * step.clock_s >= _EVERY_STEP)
