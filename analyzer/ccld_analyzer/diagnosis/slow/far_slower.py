"""Decides whether a rank with no onset is so much slower than its peers that it must be faulty."""

import math
from dataclasses import replace

import numpy as np

from ...state.columns import Column
from ...state.ranks import Rank
from ...state.vitals import MAX_READINGS
from .measures import overlap
from .measures.comparison import compare
from .measures.excess import MIN_SHARE
from .measures.lateness import Grounds, Lateness, Reason
from .measures.rise import Level, level
from .measures.statistics import MIN_WINDOWS, Shares, coverings, lower_median, median, middles, sample, spread
from .measures.time_shares import busy_shares, timelines, windows_in
from .measures.view import MAX_STAGE_SAMPLE, View, usual_step

# A rank that computes 10% longer must be named. It measures as less, because some of its time is the same on all ranks.
FAR_SLOWER = 0.08
# The measure must pass that by this many standard errors. An open finding stays down to this part of it.
_ERRORS, _STAYS = 2.0, 0.6
# The slowest of n healthy ranks is about sqrt(2 ln n) deviations above the rest. Fewer than one job in 10,000 has a
# rank that is this many more above. Fewer ranks than the second number do not show their spread.
_DEVIATIONS_BEYOND_CHANCE, _RANKS_FOR_SPREAD = 2.25, 16
# Ranks with one role make about as many operations as each other, within this factor.
_SAME_ROLE = 2
# Under overlap, a gap of this share of a step holds the forward pass, and is a fair sample of a rank's speed.
_LONG_GAP = 0.3
# Peers whose time outside operations is within this factor of their longest gap have next to no other gap.
_NEVER_IDLE = 1.25
# Some of the waits for a late rank fall in other communicators than its busiest.
_WAITS_MISSED = 1.2
_PARTNERS_SAMPLED = 8


class Fleet:
    """How long each stage's ranks work, measured at most once in a review."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._samples: dict[tuple[int, int, bool], tuple[float, Column, Shares]] = {}

    def logs(self, late: Lateness) -> tuple[float, Shares]:
        """Return the log of a late rank's work over its stage's median, and those of a sample of the other ranks."""
        # Spans within a factor of two share one sample of the stage, which may have thousands of ranks.
        key = self._view.stage_of[late.rank.row], math.floor(math.log2(late.excess.span_s)), late.overlapped
        if key not in self._samples:
            ranks = sample(self._view.stage(late.rank.row), MAX_STAGE_SAMPLE)
            self._samples[key] = late.excess.span_s, ranks, self._work(ranks, late.excess.span_s, late.overlapped)
        span_s, ranks, logs = self._samples[key]
        others = logs[(ranks != late.rank.row) & ~np.isnan(logs)]
        usual = float(median(others)) if len(others) else math.nan
        return self._work(np.array([late.rank.row]), span_s, late.overlapped).item() - usual, others - usual

    def _work(self, ranks: Column, span_s: float, by_gap: bool) -> Shares:
        if by_gap:
            paces, lengths = self._view.paces(ranks, min(windows_in(span_s), MAX_READINGS))
            shares, seconds = paces.longest_gap_s / paces.clock_s, paces.clock_s
        else:
            shares, seconds, lengths = timelines(self._view, ranks, windows_in(span_s))
        lower, upper = middles(shares, np.maximum(coverings(seconds, lengths, span_s), 1))
        return np.where(lengths > 0, np.log(np.maximum((lower + upper) / 2, 1e-6)), np.nan)


def how_much_slower(view: View, late: Lateness) -> Level:
    """Return the share by which a late rank works longer than its peers in most steps."""
    series = compare(view, late, by_gap=late.by_gap)
    if (count := series.covering(late.excess.span_s)) < MIN_WINDOWS:
        return Level(0.0, 0.0)
    whole = level(series.slower[-count:])
    # A checkpoint or a log in every few windows raises the mean, but not the median.
    steady = min(2 * lower_median(series.slower[-count:]) / whole.mean, 1) if whole.mean > 0 else 0.0
    if not late.overlapped:
        return Level(whole.mean * steady, whole.error)
    slower = _slower_under_overlap(view, late)
    return Level(slower * steady, slower * whole.error / max(whole.mean, 1e-9))


def _slower_under_overlap(view: View, late: Lateness) -> float:
    computing = late.idle[0] if view.in_pipeline(late.rank) and not late.by_gap else overlap.computing(late.idle[0])
    cost, (gap, longer) = _cost_if_uniform(view, late), _longest_gap(view, late)
    if gap < _LONG_GAP or longer <= 0:
        return cost / max(computing - cost, cost / 10)
    # A longer gap may be a slower GPU, or a chore before an equally fast backward pass. Rank 0 is known to have chores.
    if late.rank.number == 0:
        return longer / max(computing - longer, longer / 10)
    # Peers that never leave their operations during the backward pass have waited longer than any one operation shows.
    hidden = 2 if late.idle[1] < _NEVER_IDLE * (gap - longer) else 1
    return min(longer / max(gap - longer, longer / 10), hidden * cost / max(computing - cost, cost / 10))


def _longest_gap(view: View, late: Lateness) -> tuple[float, float]:
    """Return the share of a step that the rank's longest gap takes, and the share by which it exceeds its peers'."""
    own, usual = (usual_step(ranks, view.now - late.excess.span_s) for ranks in ([late.rank], late.peers))
    if own is None or usual is None:
        return 0.0, 0.0
    return own.longest_gap_s / own.clock_s, (own.longest_gap_s - usual.longest_gap_s) / own.clock_s


def _cost_if_uniform(view: View, late: Lateness) -> float:
    """Limit a cost that was inferred from one gap by the waits of the rank's partners, as in tensor parallelism."""
    members = [one for one in view.fresh_members(late.rank) if view.comparable[one.communicator.row]]
    if len(members) < 2:
        return late.cost
    member = max(members, key=lambda one: one.calls)
    others = sample(np.delete(view.members(np.array([member.communicator.row])), member.local_rank), _PARTNERS_SAMPLED)
    shares = busy_shares(view, np.append(member.row, others), late.excess.span_s)
    waits = float(median(shares[1:]) - shares[0])
    # If its partners are as slow, they do not wait for it.
    return min(late.cost, _WAITS_MISSED * waits) if waits >= _longest_gap(view, late)[1] / 2 > 0 else late.cost


def far_slower(view: View, late: Lateness, slower: Level, fleet: Fleet) -> Grounds | None:
    """Return grounds if the rank stands out even from the slowest that a healthy stage of its size would have."""
    if not late.outlier or _has_another_role(late.rank, late.peers):
        return None
    own, others = fleet.logs(late)
    # Under overlap, the slowest rank's gaps overstate how slow it is, so its own measure counts if that is lower.
    own = min(own, math.log1p(slower.mean)) if own > 0 or not late.overlapped else math.log1p(slower.mean)
    if not own >= max(math.log1p(FAR_SLOWER) * (not late.overlapped), _natural_range(others)):
        return None
    answer = f"it computes {slower.mean:.0%} longer than its peers, which is more than healthy ranks differ by"
    return Grounds(Reason.SIZE, answer, replace(late, grounds=None), floor=_STAYS * FAR_SLOWER * (not late.overlapped))


def is_sure(slower: Level) -> bool:
    return slower.mean - _ERRORS * slower.error >= FAR_SLOWER


def cost_without_past(view: View, late: Lateness, fleet: Fleet) -> float:
    """Return what replacing the rank would surely save. The slowest healthy rank would then set the pace."""
    if late.overlapped:
        gap, longer = _longest_gap(view, late)
        return min(late.cost, longer) if gap >= _LONG_GAP and longer >= MIN_SHARE else _cost_if_uniform(view, late)
    own, others = fleet.logs(late)
    if not own > 0:
        return late.cost
    return late.cost * (1 - math.expm1(others[others < own / 2].max(initial=0)) / math.expm1(own))


def _natural_range(logs: Shares) -> float:
    if len(logs) + 1 < _RANKS_FOR_SPREAD:
        return 0.0
    return (math.sqrt(2 * math.log(len(logs))) + _DEVIATIONS_BEYOND_CHANCE) * spread(logs)


def _has_another_role(rank: Rank, peers: list[Rank]) -> bool:
    """Return whether the rank makes far more or far fewer operations than its peers, as a generator does."""
    own, usual = rank.operations + 1, float(median([peer.operations for peer in peers])) + 1
    return not 1 / _SAME_ROLE <= own / usual <= _SAME_ROLE
