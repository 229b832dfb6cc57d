"""Ranks that compute for longer than those that do the same work.

Over the same operations, such a rank spends longest outside any operation, and waits least. A rank that is late only
because another kept it waiting has spent that time inside an operation, so it does not show here.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ...state._job import Communicator, Rank
from . import _overlap
from ._statistics import (
    FEWEST_STRETCHES,
    LASTING_S,
    LEAST_SHARE,
    Excess,
    Shares,
    excesses,
    lower_median,
    persists,
    spread,
)
from ._view import View, beginning, delays, latest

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
# A pipeline's stage computes for only a part of each step, and the least cost falls with that part, down to this.
_LEAST_COMPUTING = 0.3
_PEERS_CONSULTED = 5


@dataclass(frozen=True, kw_only=True)
class Lateness:
    rank: Rank
    communicator: Communicator | None  # None for a rank that is compared with its own past
    peers: list[Rank]  # a few that it was compared with
    excess: Excess
    cost: float  # as a share of step time
    since: float
    anchor: str
    span_s: float
    idle: tuple[float, float]  # shares of time outside any operation: its own, and its peers'
    overlapped: bool = False
    by_gap: bool = False  # `idle` is only the longest gap of each step
    certain: bool = True  # it cannot have been waiting unseen
    apart: bool = True  # from its stage, and not just the slowest of a wide range
    baseline: Shares | None = None  # of its pipeline's stages, where that is what it was compared with

    @property
    def key(self) -> tuple[str, int]:
        return "late", self.rank.number

    def excess_delays(self) -> tuple[float, float]:
        """By what shares of time it collected more garbage than its peers, and waited longer for a core."""
        own, *others = (delays(rank, self.span_s) for rank in (self.rank, *self.peers))
        collecting, queueing = np.maximum(own - np.median(others, axis=0), 0)
        return float(collecting), float(queueing)


def find_late_ranks(view: View) -> list[Lateness]:
    worst: dict[Rank, Lateness] = {}
    known = [late for late in view.memory.values() if isinstance(late, Lateness) and not late.by_gap]
    for communicator in (one for one in view.alike if one in view.fresh):
        for late in _late_members(view, communicator, [late for late in known if late.communicator is communicator]):
            worst[late.rank] = max(worst.get(late.rank, late), late, key=lambda one: (one.certain, one.cost))
    stages: dict[tuple[int, int], dict[Rank, float]] = {}
    counts = Counter(id(view.stage_of[rank]) for rank in worst)
    placed = (_place_in_stage(view, late, stages, counts[id(view.stage_of[rank])]) for rank, late in worst.items())
    return list(filter(None, placed))


def _late_members(view: View, communicator: Communicator, known: list[Lateness]) -> Iterator[Lateness]:
    history = communicator.history
    seconds = np.maximum(history.elapsed.max(axis=1), 1e-6)
    table = history.idle / seconds[:, None]
    if not history.steps.all():
        # Ranks that have run out of data, as under DDP's join, only wait. Those that still train are not late.
        stepping = np.count_nonzero(history.steps, axis=1)
        table[(stepping > 0) & (2 * stepping <= communicator.size)] = 0
    scale = 1.0
    if communicator.members[0].rank.number in view.pipeline_of:
        scale = max(lower_median(table[-FEWEST_STRETCHES:, 0]), _LEAST_COMPUTING)
    found = {excess.column: excess for excess in excesses(table, seconds, len(view.job.ranks), scale)}
    for late in known:
        count = sum(stretch.ended_at - stretch.seconds / 2 > late.since for stretch in history.stretches)
        if late.excess.column not in found and (excess := persists(table, late.excess, count, scale)):
            found[excess.column] = excess
    for excess in found.values():
        weighed = _weigh(view, communicator, excess, seconds, scale)
        if weighed and not _may_pass(view, weighed, table):
            yield weighed


def _weigh(view: View, communicator: Communicator, excess: Excess, seconds: Shares, scale: float) -> Lateness | None:
    history, member, count = communicator.history, communicator.members[excess.column], excess.stretches
    elapsed, busy, idle = (
        (table[-count:] / seconds[-count:, None]).mean(axis=0)
        for table in (history.elapsed, history.busy, history.idle)
    )

    def above_peers(shares: Shares) -> float:
        return float(shares[excess.column] - shares[excess.ordinary].mean())

    # Its peers must have waited for it. A broadcast's root that runs ahead has not.
    cost = excess.share - max(above_peers(elapsed), 0)
    span_s, (since, anchor) = float(seconds[-count:].sum()), beginning(communicator, count)
    if view.waits_on_other_clock(member, span_s):
        return None
    peers = [communicator.members[int(column)].rank for column in excess.ordinary[:_PEERS_CONSULTED]]
    known: Lateness | None = view.memory.get(("late", member.rank.number))
    stretches = latest(communicator, count)
    operations = max(stretches.operations.sum() / max(stretches.steps.sum(), 1), 1)
    # Its agent has just started, or is of a release that does not say which operations overlap.
    untold = stretches.steps.any() and operations > 1.5 and len(member.rank.vitals.paces) < 3
    if untold and (member.rank.vitals.pace_reader or cost < _UNTOLD_COST):
        return known
    certain, overlapped = not view.may_wait_unseen(member, span_s), _overlap.overlaps(member.rank)
    # Under overlap, a rank that was kept waiting elsewhere has less of its time covered by operations than its peers.
    elsewhere = _overlap.waited_elsewhere(view, member, peers, span_s)
    if member.rank.number in view.pipeline_of:
        elsewhere = max(elsewhere, above_peers(elapsed - idle - busy))
    if overlapped:
        least = _overlap.least_cost(member.rank, peers, since, cost, -above_peers(busy) / operations, elsewhere)
        forgotten = since < member.rank.vitals.paces[0].at + LASTING_S
        if forgotten and known and known.communicator is communicator and known.overlapped and not known.by_gap:
            # The past that showed what its lateness costs is gone.
            least = max(least, cost * known.cost / known.excess.share)
        cost = min(cost, least)
        if _overlap.kept_by_partner(view, member, span_s, cost):
            return None
    elif not member.rank.vitals.paces and communicator.gpu_clock and (untold or elsewhere >= LEAST_SHARE):
        certain = False  # overlap cannot be told
    own, usual = float(idle[excess.column]), float(idle[excess.ordinary].mean())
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
        idle=(own, usual),
        overlapped=overlapped,
        certain=certain,
    )


def _place_in_stage(
    view: View, late: Lateness, stages: dict[tuple[int, int], dict[Rank, float]], count: int
) -> Lateness | None:
    """One communicator can mislead: beside a fast rank, any other looks slow. `count` of its stage are late."""
    stage = view.stage_of[late.rank]
    known: Lateness | None = view.memory.get(late.key)
    if late.cost < 2 * LEAST_SHARE and late.rank.number in view.pipeline_of and not known:
        # In a light stage, a little lateness is taken up by the wait for a heavier one.
        loads = view.idle_shares((other[0] for other in view.stages if other is not stage), late.span_s)
        if max(loads.values(), default=0) > late.idle[0] + late.cost:
            return None
    if len(stage) <= 2 or (known and known.apart):
        return late
    # Spans within a factor of two share one look at the stage, which may have thousands of ranks.
    key = id(stage), math.floor(math.log2(late.span_s))
    if key not in stages:
        stages[key] = view.idle_shares(stage, late.span_s)
    if late.rank not in stages[key]:
        return None
    shares = np.array(list(stages[key].values()))
    above = shares - lower_median(shares)
    own = stages[key][late.rank] - lower_median(shares)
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
    several = sum(member.communicator in view.fresh for member in late.rank.members.values()) > 1
    if unmarked and several and late.cost < max(_UNMARKED_COST, _UNMARKED_LOST_S / late.span_s):
        return True
    # Peers that always have an operation running are within one step's buckets or layers.
    if unmarked and len(earlier) < FEWEST_STRETCHES and (several or late.idle[1] < LEAST_SHARE):
        return late.span_s < _IN_TURN_S
    above = earlier - np.sort(earlier, axis=1)[:, (table.shape[1] - 1) // 2, None]
    as_late = np.delete(above, late.excess.column, axis=1).max(axis=1) >= max(late.excess.share / 2, _LEAST_TURN)
    return late.span_s < (_UNMARKED_IN_TURN_S if unmarked else _IN_TURN_S) and as_late.sum() > max(len(earlier) / 6, 2)


def _slowed_down(late: Lateness) -> bool:
    """It computes for longer than before it became late, while its peers do not."""
    assert late.communicator is not None
    history, count = late.communicator.history, late.excess.stretches
    stretches = latest(late.communicator, len(history.stretches))
    if len(history.stretches) - count < 4:
        return False
    each_s = history.idle / stretches.operations[:, None]
    before, after = np.median(each_s[:-count][-16:], axis=0), np.median(each_s[-count:], axis=0)
    step_s = np.median(stretches.seconds[-count:] / stretches.operations[-count:])
    grown = (after - before) / step_s
    own, others = grown[late.excess.column], grown[late.excess.ordinary].mean()
    return bool(own >= max(0.75 * late.cost, _overlap.LEAST_GROWTH) and others <= own / 4)
