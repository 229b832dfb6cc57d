"""Ranks that compute for longer than those that do the same work.

Over the same operations, such a rank spends longest outside any operation, and waits least. A rank that is late only
because another kept it waiting has spent that time inside an operation, so it does not show here.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ...state.columns import Column, marked
from ...state.ranks import Communicator, Rank
from . import _overlap
from ._candidates import find_candidates, idle_table
from ._spending import idle_shares, may_wait_unseen, waits_on_other_clock
from ._statistics import (
    FEWEST_STRETCHES,
    LASTING_S,
    LEAST_SHARE,
    Excess,
    Shares,
    Suspicion,
    confirmed,
    lower_median,
    lower_medians,
    median,
    persists,
    sample,
    spread,
)
from ._view import MOST_OF_A_STAGE, MOST_REWEIGHED, View, beginning, latest, rows_of

# Healthy GPUs of one model differ by up to about 3%.
LEAST_SLOWER = 0.033
# On GPUs with no optimizer to mark the steps, one long step can pass for a lasting fault, and overlap for a large one.
# So a job with several communicators needs this cost, and this much time lost.
_UNMARKED_COST, _UNMARKED_LOST_S = 0.07, 1.5
# Lateness must last this long where other ranks have lately been as late, and at the start of such a job.
_IN_TURN_S, _UNMARKED_IN_TURN_S = 15.0, 48.0
_TURNS_REMEMBERED, _LEAST_TURN = 48, 0.08
# With no word on overlap, less than this may be a healthy GPU's.
_UNTOLD_COST = 0.15
_PEERS_CONSULTED = 5


class Overrun(NamedTuple):
    """How a trainer's plans show that a rank is late."""

    opening: bool  # it is late for its steps, and not slow in their passes
    steps: int
    opening_s: float  # by which it was later for them than its peers, in all
    factor: float  # measured over planned time, for all ranks together


@dataclass(frozen=True, kw_only=True)
class Lateness:
    rank: Rank
    communicator: Communicator | None  # None for a rank that is compared with its own past, or with its plans
    peers: list[Rank]  # a few that it was compared with
    excess: Excess
    cost: float  # as a share of step time
    since: float
    anchor: str
    span_s: float
    weighed_at: float
    idle: tuple[float, float]  # shares of time outside any operation: its own, and its peers'
    overlapped: bool = False
    by_gap: bool = False  # `idle` is only the longest gap of each step
    certain: bool = True  # it cannot have been waiting unseen
    apart: bool = True  # from its stage, and not just the slowest of a wide range
    baseline: Shares | None = None  # of its pipeline's stages, where that is what it was compared with
    plan: Overrun | None = None  # and then `idle` is its computing time, and its plans' at its peers' pace

    @property
    def key(self) -> tuple[str, int]:
        return "late", self.rank.number

    def excess_delays(self, view: View) -> tuple[float, float]:
        """By what shares of time it collected more garbage than its peers, and waited longer for a core."""
        delays = view.delays(rows_of([self.rank, *self.peers]), self.span_s)
        collecting, queueing = (max(float(shares[0] - median(shares[1:])), 0.0) for shares in delays)
        return collecting, queueing


# By stage and by the octave of a span: the span that was looked at, and the shares of time outside any operation.
_Looks = dict[tuple[int, int], tuple[float, Shares]]


def find_late_ranks(view: View, excused: Column) -> list[Lateness]:
    """`excused` is a mask of the ranks whose lateness has been explained."""
    tested, untested = find_candidates(view, excused | view.postponed)
    known: dict[Communicator, list[Lateness]] = {}
    for late in view.remembered[:MOST_REWEIGHED]:
        if not late.by_gap and late.communicator and late.communicator.members:
            known.setdefault(late.communicator, []).append(late)
    worst: dict[Rank, Lateness] = {}
    for one in sorted((one for one in tested | known if view.comparable[one.row]), key=lambda one: one.row):
        for late in _late_members(view, one, tested.get(one, []), known.get(one, [])):
            worst[late.rank] = max(worst.get(late.rank, late), late, key=lambda late: (late.certain, late.cost))
    if not worst:
        return []
    # Those that were not tested count as late, so that a few of a crowd never seem to stand apart.
    counts = np.bincount(view.stage_of[marked(np.append(rows_of(worst), untested), len(view.job.ranks))])
    looks: _Looks = {}
    placed = (_place_in_stage(view, late, looks, counts[view.stage_of[rank.row]]) for rank, late in worst.items())
    return list(filter(None, placed))


def _late_members(
    view: View, communicator: Communicator, suspicions: list[Suspicion], known: list[Lateness]
) -> Iterator[Lateness]:
    table, seconds, scale = idle_table(view, communicator)
    excesses = (confirmed(table, seconds, suspicion, len(view.job.ranks), scale) for suspicion in suspicions)
    found = {excess.column: excess for excess in excesses if excess}
    for late in (late for late in known if late.excess.column not in found):
        stretches = latest(communicator)
        count = np.count_nonzero(stretches.ended_at - stretches.seconds / 2 > late.since)
        if excess := persists(table, late.excess, int(count), scale):
            found[excess.column] = excess
    for excess in found.values():
        weighed = _weigh(view, communicator, excess, seconds, scale)
        if weighed and not _may_pass(view, weighed, table):
            yield weighed


def _weigh(view: View, communicator: Communicator, excess: Excess, seconds: Shares, scale: float) -> Lateness | None:
    history, member, count = communicator.history, communicator.members[excess.column], excess.stretches
    compared, weights = np.append(excess.column, excess.ordinary), 1 / count / seconds[-count:]
    elapsed, busy, idle = (weights @ one[-count:, compared] for one in (history.elapsed, history.busy, history.idle))

    def above_peers(shares: Shares) -> float:
        return float(shares[0] - shares[1:].mean())

    # Its peers must have waited for it. A broadcast's root that runs ahead has not.
    cost = excess.share - max(above_peers(elapsed), 0)
    span_s, (since, anchor) = float(seconds[-count:].sum()), beginning(communicator, count)
    if waits_on_other_clock(view, member, span_s):
        return None
    peers = [communicator.members[int(column)].rank for column in excess.ordinary[:_PEERS_CONSULTED]]
    known: Lateness | None = view.memory.get(("late", member.rank.number))
    stretches = latest(communicator, count)
    operations = max(stretches.operations.sum() / max(stretches.steps.sum(), 1), 1)
    # Its agent has just started, or is of a release that does not say which operations overlap.
    untold = stretches.steps.any() and operations > 1.5 and len(member.rank.paces) < 3
    if untold and (member.rank.pace_reader or cost < _UNTOLD_COST):
        return known
    certain, overlapped = not may_wait_unseen(view, member, span_s), _overlap.overlaps(member.rank)
    # Under overlap, a rank that was kept waiting elsewhere has less of its time covered by operations than its peers.
    elsewhere = _overlap.waited_elsewhere(view, member, peers, span_s)
    if view.in_pipeline(member.rank):
        elsewhere = max(elsewhere, above_peers(elapsed - idle - busy))
    if overlapped:
        least = _overlap.least_cost(member.rank, peers, since, cost, -above_peers(busy) / operations, elsewhere)
        forgotten = since < member.rank.paces[0].at + LASTING_S
        if forgotten and known and known.communicator is communicator and known.overlapped and not known.by_gap:
            # The past that showed what its lateness costs is gone.
            least = max(least, cost * known.cost / known.excess.share)
        cost = min(cost, least)
        if _overlap.kept_by_partner(view, member, span_s, cost):
            return None
    elif not member.rank.paces and communicator.gpu_clock and (untold or elsewhere >= LEAST_SHARE):
        certain = False  # overlap cannot be told
    own, usual = float(idle[0]), float(idle[1:].mean())
    least_cost = max(scale * LEAST_SHARE, LEAST_SLOWER * ((_overlap.computing(own) if overlapped else own) - cost))
    if cost < (least_cost / 2 if known else least_cost):
        return None
    if known and excess.stretches == len(seconds):
        since, anchor = min(since, known.since), known.anchor
    return Lateness(
        rank=member.rank,
        communicator=communicator,
        peers=peers,
        excess=excess,
        cost=min(float(cost), 1.0),
        since=since,
        anchor=anchor,
        span_s=span_s,
        weighed_at=view.now,
        idle=(own, usual),
        overlapped=overlapped,
        certain=certain,
    )


def _place_in_stage(view: View, late: Lateness, looks: _Looks, count: int) -> Lateness | None:
    """One communicator can mislead: beside a fast rank, any other looks slow. `count` of its stage are late."""
    known: Lateness | None = view.memory.get(late.key)
    if known and known.apart:
        return late
    stage, label = view.stage(late.rank.row), view.stage_of[late.rank.row]
    if late.cost < 2 * LEAST_SHARE and view.in_pipeline(late.rank) and not known:
        # In a light stage, a little lateness is taken up by the wait for a heavier one.
        firsts = np.concatenate([stages[:, 0] for stages in view.stages])
        others = sample(firsts[view.stage_of[firsts] != label], MOST_OF_A_STAGE)
        if (idle_shares(view, others, late.span_s) > late.idle[0] + late.cost).any():
            return None
    if len(stage) <= 2:
        return late
    # Spans within a factor of two share one look at the stage, which may have thousands of ranks.
    key = label, math.floor(math.log2(late.span_s))
    if key not in looks:
        shares = idle_shares(view, sample(stage, MOST_OF_A_STAGE), late.span_s)
        looks[key] = late.span_s, shares[~np.isnan(shares)]
    span_s, shares = looks[key]
    if not len(shares) or math.isnan(idle := idle_shares(view, rows_of([late.rank]), span_s).item()):
        return None
    above, own = shares - lower_median(shares), idle - lower_median(shares)
    if own < late.excess.share / 2:
        return None
    # Where half of the ranks are slow, the other half may be fast. Only the past can tell.
    if late.overlapped:  # and so the shares of waiting ranks say little
        by_chance = _overlap.natural_range(view, late.rank, late.span_s)
        apart = 2 * count < len(stage) and late.cost / _overlap.computing(late.idle[0]) >= by_chance
        return replace(late, apart=apart or _overlap.slowed_down(late.rank, late.peers, late.since, by_chance))
    apart = 2 * (above >= own / 2).sum() < len(shares) and own >= view.deviations_apart * spread(shares)
    return replace(late, apart=apart or _slowed_down(late))


def _may_pass(view: View, late: Lateness, table: Shares) -> bool:
    """It may be only this rank's turn, as when lengths are drawn for many steps at once, or a step is long."""
    assert late.communicator is not None
    if late.key in view.memory:
        return False
    earlier = table[: -late.excess.stretches][-_TURNS_REMEMBERED:]
    unmarked = late.communicator.gpu_clock and not late.rank.steps
    several = len(view.fresh_members(late.rank)) > 1
    if unmarked and several and late.cost < max(_UNMARKED_COST, _UNMARKED_LOST_S / late.span_s):
        return True
    # Peers that always have an operation running are within one step's buckets or layers.
    if unmarked and len(earlier) < FEWEST_STRETCHES and (several or late.idle[1] < LEAST_SHARE):
        return late.span_s < _IN_TURN_S
    above = earlier - lower_medians(earlier)
    as_late = np.delete(above, late.excess.column, axis=1).max(axis=1) >= max(late.excess.share / 2, _LEAST_TURN)
    return late.span_s < (_UNMARKED_IN_TURN_S if unmarked else _IN_TURN_S) and as_late.sum() > max(len(earlier) / 6, 2)


def _slowed_down(late: Lateness) -> bool:
    """It computes for longer than before it became late, while its peers do not."""
    assert late.communicator is not None
    history, count = late.communicator.history, late.excess.stretches
    stretches = latest(late.communicator)
    if len(history.stretches) - count < 4:
        return False
    each_s = history.idle[:, np.append(late.excess.column, late.excess.ordinary)] / stretches.operations[:, None]
    before, after = median(each_s[:-count][-16:]), median(each_s[-count:])
    step_s = median(stretches.seconds[-count:] / stretches.operations[-count:])
    grown = (after - before) / step_s
    own, others = grown[0], grown[1:].mean()
    return bool(own >= max(0.75 * late.cost, _overlap.LEAST_GROWTH) and others <= own / 4)
