"""Estimates what a late rank costs when communication overlaps computation.

An early rank starts an operation and keeps computing. It seems to wait at each of DDP's buckets but loses time only
once, so a GPU that is 1% slower can look 20% late. The sum of the waits is only an upper bound.
"""

import numpy as np

from ....state.columns import Column
from ....state.ranks import Member, Rank
from ....state.vitals import MAX_READINGS, Pace
from .statistics import MIN_WINDOWS, Shares, covering, lower_median, median, sample, spread
from .time_shares import busy_shares
from .view import MAX_STAGE_SAMPLE, View, columns, usual_step

# A peer's work, or the count of operations, counts as unchanged within this share.
_UNCHANGED = 0.1
_PAST_S = 60.0
_COMPUTING = 0.85
# A healthy but slowish GPU can show less growth than this by chance.
MIN_GROWTH = 0.04
# One gap is a small sample of a step, and a little logging can lengthen it.
MIN_SLOWER_BY_GAP = 0.06
# Lateness minus waits in other communicators counts only from this share of those waits, as both are estimates.
_MIN_REMAINDER = 0.5
# A gap of this share of a step holds the forward pass, and is a fair sample of a rank's speed.
LONG_GAP = 0.3
# Peers gain a layer on a rank that is slower by s in 1/s layers, while their gaps shrink to none. So s is about this
# share of one layer's gap over all of theirs.
_RUN_UP = 0.6
_Change = tuple[Pace | None, Pace | None]  # a typical step before the lateness began, and since


def overlapping(view: View, ranks: Column) -> Column:
    """Return a mask of the given ranks that compute during more than about one operation in each step."""
    series = view.job.rank_table.paces
    grown = columns(Pace, series.back(ranks) - series.back(ranks, MAX_READINGS))
    return np.asarray(grown.overlapping > 1.5 * grown.steps)


def gap_shares(view: View, ranks: Column, readings: int) -> Shares:
    """Return each rank's share of time in its steps' longest gaps, over its last readings; 0 if it has too few."""
    series = view.job.rank_table.paces
    grown = columns(Pace, series.back(ranks) - series.back(ranks, readings))
    return np.asarray(grown.longest_gap_s / np.maximum(grown.clock_s, 1e-6) * (series.count[ranks] > MIN_WINDOWS))


def computing(idle: float) -> float:
    """Estimate a rank's share of time computing, which includes computation while operations run."""
    return max(idle, _COMPUTING)


def proven_cost(rank: Rank, peers: list[Rank], since: float, waits: float, mean_wait: float, elsewhere: float) -> float:
    """Return the share of step time that the rank's lateness provably costs.

    `waits` is its peers' total extra wait, and `elsewhere` is its own extra wait in other communicators.
    """
    own, usual = usual_step([rank], since), usual_step(peers, since)
    if own is None or usual is None:
        return 0.0
    # The wait in a single operation, like the excess of a single gap, built up within one step and so is real.
    longer_s = max(usual.longest_operation_s - own.longest_operation_s, own.longest_gap_s - usual.longest_gap_s)
    longest_wait = longer_s / own.clock_s
    slower = slower_by_gap(own, usual, waits) * computing(own.idle_s / own.clock_s)
    grown = _growth((_before([rank], since), own), (_before(peers, since), usual))
    cost = max(mean_wait, longest_wait, slower, grown, _cost_by_run_up(own, usual)) - elsewhere
    return cost if cost >= _MIN_REMAINDER * elsewhere else 0.0


def _cost_by_run_up(own: Pace, usual: Pace) -> float:
    """Estimate the cost under FSDP from how soon in each step the peers get a whole layer ahead.

    From then on they always have an operation running. So the slower the rank, the fewer gaps its peers have.
    """
    if own.longest_gap_s >= LONG_GAP * own.clock_s or not 2 * usual.idle_s < own.idle_s >= own.clock_s / 2:
        return 0.0
    gap_s = own.idle_s / max(own.overlapping, 1)
    slower = _RUN_UP * gap_s / max(usual.idle_s - usual.longest_gap_s, gap_s / 4)
    return slower / (1 + slower) * _COMPUTING


def slower_by_gap(own: Pace, usual: Pace, waits: float) -> float:
    """Return the share of its computation that a rank would save at its peers' speed, by each step's longest gap."""
    longer_s = own.longest_gap_s - usual.longest_gap_s
    # One wait shortens a peer's gap, by up to twice the mean wait. Only the remaining difference is proof.
    proven = longer_s - 2 * waits * own.clock_s / max(own.overlapping, 1) >= MIN_SLOWER_BY_GAP * own.longest_gap_s
    return longer_s / own.longest_gap_s if proven and longer_s > 0 else 0.0


def natural_range(view: View, rank: Rank, span_s: float) -> float:
    """Return the share by which a stage's slowest rank may be slower by chance. Gaps are used: waits overstate it."""
    stage = (view.stage_of == view.stage_of[rank.row]).nonzero()[0]
    readings = np.count_nonzero(columns(Pace, rank.paces.array()).at >= view.now - span_s)
    shares = gap_shares(view, sample(stage, MAX_STAGE_SAMPLE), max(int(readings), 1))
    return view.outlier_deviations * spread(shares) / max(lower_median(shares), 1e-9) if len(stage) > 2 else 0.0


def waited_elsewhere(view: View, member: Member, peers: list[Rank], span_s: float) -> float:
    """Return the share of time that the rank waited beyond its peers, in collectives of its other communicators."""
    others = [other for other in view.fresh_members(member.rank) if other is not member]
    if not others:
        return 0.0
    # Ranks that do the same work make their communicators in the same order.
    matches = [rank.members.get(other.number) for rank in (member.rank, *peers) for other in others]
    rows = np.array([one.row if one and view.fresh[one.communicator.row] else -1 for one in matches])
    shares = np.zeros((1 + len(peers), len(others)))
    shares.ravel()[rows >= 0] = busy_shares(view, rows[rows >= 0], span_s)
    return float(np.maximum(shares[0] - median(shares[1:]), 0).sum())


def delayed_by_other_rank(view: View, member: Member, span_s: float, cost: float) -> bool:
    """Return whether the rank is late because it waits for an even slower rank in another communicator."""
    for other in member.rank.members.values():
        if other is not member and view.comparable[other.communicator.row]:
            history = other.communicator.history
            count = covering(history.elapsed[:, other.local_rank], span_s)
            busy, idle = (table[-count:].sum(axis=0) / span_s for table in (history.busy, history.idle))
            if np.minimum(idle - idle[other.local_rank], busy[other.local_rank] - busy).max() >= cost / 2:
                return True
    return False


def _growth(own: _Change, peers: _Change) -> float:
    """Return the share by which steps have grown, as far as the rank's own work has grown and its peers' has not."""
    before, now = peers
    if not now or not before or abs(now.operations - before.operations) > _UNCHANGED * before.operations:
        return 0.0
    if abs(_gap_growth(peers)) > _UNCHANGED or (beyond := _gap_growth(own) - _gap_growth(peers)) < MIN_GROWTH:
        return 0.0
    return min(1 - before.clock_s / now.clock_s, 4 * beyond)


def _gap_growth(change: _Change) -> float:
    before, now = change
    return 1 - before.longest_gap_s / now.longest_gap_s if now and before and now.longest_gap_s else 0.0


def _before(ranks: list[Rank], since: float) -> Pace | None:
    return usual_step(ranks, since - _PAST_S, since)
