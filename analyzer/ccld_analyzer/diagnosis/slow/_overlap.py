"""What lateness costs where communication overlaps computation.

There, a rank that is early starts an operation and computes on. It seems to wait at each of DDP's buckets, though it
loses time only once, so that a GPU that is 1% slower can look 20% late. The sum of the waits is only an upper bound.
"""

import math

import numpy as np

from ...state._job import Rank
from ...state._vitals import Pace
from ._view import mean_step

# A peer's own work, or the count of operations, is the same as before if it is within this share.
_UNCHANGED = 0.1
_PAST_S = 60.0
# What is left of a lateness after waits elsewhere is believed only from this share of them, as both are estimates.
_LEAST_REMAINDER = 0.5


def overlaps(rank: Rank) -> bool:
    paces = rank.vitals.paces
    return len(paces) > 1 and paces[-1].overlapping - paces[0].overlapping > 1.5 * (paces[-1].steps - paces[0].steps)


def least_cost(rank: Rank, peers: list[Rank], since: float, waits: float, mean_wait: float, elsewhere: float) -> float:
    """The most that can be shown of `waits`. `elsewhere` is by how much more it waited in other communicators."""
    own, usual = mean_step(rank, since), _typical(peers, since)
    if own is None or usual is None:
        return 0.0
    # The wait in any one operation has built up within a step.
    longest_wait = (usual.longest_operation_s - own.longest_operation_s) / own.clock_s
    # A peer's longest gap is shortened by one wait at most. What remains shows how much slower the rank computes.
    longer_gap_s = own.longest_gap_s - usual.longest_gap_s - waits * own.clock_s / max(own.overlapping, 1)
    slower = longer_gap_s / max(own.longest_gap_s, 1e-9) * own.idle_s / own.clock_s
    cost = (
        max(mean_wait, longest_wait, slower, _growth(own, usual, _typical(peers, since - _PAST_S, since))) - elsewhere
    )
    return cost if cost >= _LEAST_REMAINDER * elsewhere else 0.0


def _growth(own: Pace, usual: Pace, before: Pace | None) -> float:
    """The share by which like steps have grown, unless the peers have more to do as well."""
    if before is None or abs(usual.operations - before.operations) > _UNCHANGED * before.operations:
        return 0.0
    if usual.longest_gap_s > (1 + _UNCHANGED) * before.longest_gap_s:
        return 0.0
    return 1 - before.clock_s / own.clock_s


def _typical(ranks: list[Rank], since: float, until: float = math.inf) -> Pace | None:
    steps = [step for rank in ranks if (step := mean_step(rank, since, until))]
    return Pace._make(np.median(steps, axis=0).tolist()) if steps else None
