"""What lateness costs where communication overlaps computation.

There, a rank that is early starts an operation and computes on. It seems to wait at each of DDP's buckets, though it
loses time only once, so that a GPU that is 1% slower can look 20% late. The sum of the waits is only an upper bound.
"""

import math
from typing import NamedTuple

import numpy as np

from ...state.columns import Column
from ...state.ranks import Member, Rank
from ...state.vitals import MAX_READINGS, Pace
from ._spending import busy_shares
from ._statistics import FEWEST_STRETCHES, Shares, covering, lower_median, median, sample, spread
from ._view import MOST_OF_A_STAGE, View, columns, usual_step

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


class _Change(NamedTuple):
    """In a typical step."""

    before: Pace | None
    now: Pace | None

    @property
    def gap_growth(self) -> float:
        """The share by which its longest gap has grown; 0 if the past is not known."""
        before, now = self
        return 1 - before.longest_gap_s / now.longest_gap_s if now and before and now.longest_gap_s else 0.0


def overlaps(rank: Rank) -> bool:
    return len(rank.paces) > 1 and bool(_overlap_between(rank.paces[0], rank.paces[-1]))


def overlapping(view: View, ranks: Column) -> Column:
    series = view.job.rank_table.paces
    return np.asarray(_overlap_between(*(columns(Pace, series.back(ranks, steps)) for steps in (MAX_READINGS, 0))))


def _overlap_between(first: Pace, last: Pace) -> bool:
    return last.overlapping - first.overlapping > 1.5 * (last.steps - first.steps)


def gap_shares(view: View, ranks: Column, readings: int) -> Shares:
    """The share of time in each step's longest gap, over the last so many readings; 0 for a rank with too few."""
    series = view.job.rank_table.paces
    grown = columns(Pace, series.back(ranks) - series.back(ranks, readings))
    return np.asarray(grown.longest_gap_s / np.maximum(grown.clock_s, 1e-6) * (series.count[ranks] > FEWEST_STRETCHES))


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
    grown = _growth(_Change(_before([rank], since), own), _Change(_before(peers, since), usual))
    cost = max(mean_wait, longest_wait, slower, grown) - elsewhere
    return cost if cost >= _LEAST_REMAINDER * elsewhere else 0.0


def slower_by_gap(own: Pace, usual: Pace, waits: float) -> float:
    """The share of its computation that a rank would save at its peers' speed, going by each step's longest gap."""
    longer_s = own.longest_gap_s - usual.longest_gap_s
    # A peer's gap is shortened by one wait, and waits build up to twice their mean. Only the rest proves it.
    proven = longer_s - 2 * waits * own.clock_s / max(own.overlapping, 1) >= LEAST_SLOWER_BY_GAP * own.longest_gap_s
    return longer_s / own.longest_gap_s if proven and longer_s > 0 else 0.0


def natural_range(view: View, rank: Rank, span_s: float) -> float:
    """By what share the slowest rank of its stage may be slower than the usual by chance. Waits would overstate it."""
    stage = (view.stage_of == view.stage_of[rank.row]).nonzero()[0]
    readings = np.count_nonzero(columns(Pace, rank.paces.array()).at >= view.now - span_s)
    shares = gap_shares(view, sample(stage, MOST_OF_A_STAGE), max(int(readings), 1))
    return view.deviations_apart * spread(shares) / max(lower_median(shares), 1e-9) if len(stage) > 2 else 0.0


def waited_elsewhere(view: View, member: Member, peers: list[Rank], span_s: float) -> float:
    """By what share of time the rank waited longer than its peers in other communicators' collectives."""
    others = [other for other in view.fresh_members(member.rank) if other is not member]
    if not others:
        return 0.0
    # Ranks that do the same work make their communicators in the same order.
    likes = [rank.members.get(other.number) for rank in (member.rank, *peers) for other in others]
    rows = np.array([like.row if like and view.fresh[like.communicator.row] else -1 for like in likes])
    shares = np.zeros((1 + len(peers), len(others)))
    shares.ravel()[rows >= 0] = busy_shares(view, rows[rows >= 0], span_s)
    return float(np.maximum(shares[0] - median(shares[1:]), 0).sum())


def kept_by_partner(view: View, member: Member, span_s: float, cost: float) -> bool:
    """In another communicator it waits for a rank that computes longer still, by enough to explain its lateness."""
    for other in member.rank.members.values():
        if other is not member and view.comparable[other.communicator.row]:
            history = other.communicator.history
            count = covering(history.elapsed[:, other.local_rank], span_s)
            busy, idle = (table[-count:].sum(axis=0) / span_s for table in (history.busy, history.idle))
            if np.minimum(idle - idle[other.local_rank], busy[other.local_rank] - busy).max() >= cost / 2:
                return True
    return False


def slowed_down(rank: Rank, peers: list[Rank], since: float, by_chance: float) -> bool:
    changes = [_Change(_before(ranks, since), typical_step(ranks, since)) for ranks in ([rank], peers)]
    own, others = (change.gap_growth for change in changes)
    return _growth(*changes) >= LEAST_GROWTH and own - others >= by_chance and abs(others) <= own / 4


def _growth(own: _Change, peers: _Change) -> float:
    """The share by which like steps have grown, as far as the rank's own work shows it and its peers' does not."""
    before, now = peers
    if not now or not before or abs(now.operations - before.operations) > _UNCHANGED * before.operations:
        return 0.0
    if abs(peers.gap_growth) > _UNCHANGED or (beyond := own.gap_growth - peers.gap_growth) < LEAST_GROWTH:
        return 0.0
    return min(1 - before.clock_s / now.clock_s, 4 * beyond)


def _before(ranks: list[Rank], since: float) -> Pace | None:
    return typical_step(ranks, since - _PAST_S, since)


def typical_step(ranks: list[Rank], since: float, until: float = math.inf) -> Pace | None:
    steps = [step for rank in ranks if (step := usual_step(rank, since, until))]
    return Pace._make(median(steps).tolist()) if steps else None
