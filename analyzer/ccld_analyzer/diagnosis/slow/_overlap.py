"""What lateness costs where communication overlaps computation.

There, a rank that is early starts an operation and computes on. It seems to wait at each of DDP's buckets, though it
loses time only once, so that a GPU that is 1% slower can look 20% late. The sum of the waits is only an upper bound.
"""

import math

import numpy as np

from ...state._job import Member, Rank
from ...state._vitals import Pace
from ._statistics import lower_median, spread
from ._view import View, covering, gap_share, usual_step

# A peer's own work, or the count of operations, is the same as before if it is within this share.
_UNCHANGED = 0.1
_PAST_S = 60.0
_COMPUTING = 0.85
# A run of bad luck on a GPU at the slow end of the normal range can show less growth than this.
LEAST_GROWTH = 0.04
# One gap is a small sample of a step, and a little logging can lengthen it.
LEAST_SLOWER_BY_GAP = 0.06
# What is left of a lateness after waits elsewhere is believed only from this share of them, as both are estimates.
_LEAST_REMAINDER = 0.5


def overlaps(rank: Rank) -> bool:
    paces = rank.vitals.paces
    return len(paces) > 1 and paces[-1].overlapping - paces[0].overlapping > 1.5 * (paces[-1].steps - paces[0].steps)


def computing(idle: float) -> float:
    """The share of time that a rank computes for, which it also does while operations run."""
    return max(idle, _COMPUTING)


def least_cost(rank: Rank, peers: list[Rank], since: float, waits: float, mean_wait: float, elsewhere: float) -> float:
    """The most that can be shown of `waits`. `elsewhere` is by how much more it waited in other communicators."""
    own, usual = usual_step(rank, since), typical_step(peers, since)
    if own is None or usual is None:
        return 0.0
    # The wait in any one operation has built up within a step, as has the lateness at the end of any one gap.
    longer_s = max(usual.longest_operation_s - own.longest_operation_s, own.longest_gap_s - usual.longest_gap_s)
    longest_wait = longer_s / own.clock_s
    slower = slower_by_gap(own, usual, waits) * computing(own.idle_s / own.clock_s)
    cost = max(mean_wait, longest_wait, slower, _growth(rank, peers, since)) - elsewhere
    return cost if cost >= _LEAST_REMAINDER * elsewhere else 0.0


def slower_by_gap(own: Pace, usual: Pace, waits: float) -> float:
    """The share of its computation that a rank would save at its peers' speed, going by each step's longest gap."""
    longer_s = own.longest_gap_s - usual.longest_gap_s
    # A peer's gap is shortened by one wait, and waits build up to twice their mean. Only the rest proves it.
    proven = longer_s - 2 * waits * own.clock_s / max(own.overlapping, 1) >= LEAST_SLOWER_BY_GAP * own.longest_gap_s
    return longer_s / own.longest_gap_s if proven and longer_s > 0 else 0.0


def natural_range(view: View, rank: Rank, span_s: float) -> float:
    """By what share the slowest rank of its stage may be slower than the usual by chance. Waits would overstate it."""
    stage = view.stage_of[rank]
    readings = max(sum(pace.at >= view.now - span_s for pace in rank.vitals.paces), 1)
    shares = np.array([gap_share(other, readings) for other in stage])
    return view.deviations_apart * spread(shares) / max(lower_median(shares), 1e-9) if len(stage) > 2 else 0.0


def waited_elsewhere(view: View, member: Member, peers: list[Rank], span_s: float) -> float:
    """By what share of time the rank waited longer than its peers in other communicators' collectives."""
    longer = 0.0
    for number, other in member.rank.members.items():
        if other is not member and (own := view.busy_share(other, span_s)):
            # Ranks that do the same work make their communicators in the same order.
            likes = (peer.members.get(number) for peer in peers)
            longer += max(own - float(np.median([view.busy_share(like, span_s) if like else 0 for like in likes])), 0)
    return longer


def kept_by_partner(view: View, member: Member, span_s: float, cost: float) -> bool:
    """In another communicator it waits for a rank that computes longer still, by enough to explain its lateness."""
    for other in member.rank.members.values():
        if other is not member and other.communicator in view.alike and other.communicator in view.fresh:
            history = other.communicator.history
            count = covering(history.elapsed[:, other.local_rank], span_s)
            busy, idle = (table[-count:].sum(axis=0) / span_s for table in (history.busy, history.idle))
            if np.minimum(idle - idle[other.local_rank], busy[other.local_rank] - busy).max() >= cost / 2:
                return True
    return False


def slowed_down(rank: Rank, peers: list[Rank], since: float, by_chance: float) -> bool:
    own, others = _gap_growth([rank], since), _gap_growth(peers, since)
    lengthened = _growth(rank, peers, since) >= LEAST_GROWTH
    return lengthened and own - others >= by_chance and abs(others) <= own / 4


def _gap_growth(ranks: list[Rank], since: float) -> float:
    """The share by which their longest gap in a step has grown since then; 0 if their past is not known."""
    now, before = typical_step(ranks, since), typical_step(ranks, since - _PAST_S, since)
    return 1 - before.longest_gap_s / now.longest_gap_s if now and before and now.longest_gap_s else 0.0


def _growth(rank: Rank, peers: list[Rank], since: float) -> float:
    """The share by which like steps have grown, as far as the rank's own work shows it and its peers' does not."""
    now, before = typical_step(peers, since), typical_step(peers, since - _PAST_S, since)
    if not now or not before or abs(now.operations - before.operations) > _UNCHANGED * before.operations:
        return 0.0
    own, others = _gap_growth([rank], since), _gap_growth(peers, since)
    if abs(others) > _UNCHANGED or own - others < LEAST_GROWTH:
        return 0.0
    return min(1 - before.clock_s / now.clock_s, 4 * (own - others))


def typical_step(ranks: list[Rank], since: float, until: float = math.inf) -> Pace | None:
    steps = [step for rank in ranks if (step := usual_step(rank, since, until))]
    return Pace._make(np.median(steps, axis=0).tolist()) if steps else None
