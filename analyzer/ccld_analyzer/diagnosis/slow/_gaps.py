"""Late ranks by the longest gap between operations in each step, where operations overlap computation.

Under FSDP, every rank but the very slowest has an operation running nearly all the time. So the time outside
operations hides a pause in the loader, and all but one of a slow host's ranks. The longest gap shows both.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...state._job import Rank
from . import _overlap
from ._lateness import LEAST_SLOWER, Lateness
from ._statistics import FEWEST_STRETCHES, Excess, excesses, lower_median, persists, spread
from ._view import View, covering, gap_share, usual_step

_PEERS_CONSULTED = 8
_MOST_TESTED = 64
_SCREEN_DEVIATIONS = 3.0


def find_long_gaps(view: View) -> list[Lateness]:
    stages = (stage for stage in view.stages if len(stage) > 1 and _overlap.overlaps(stage[0]))
    return [late for stage in stages for late in _in_stage(view, stage)]


def _in_stage(view: View, stage: list[Rank]) -> Iterator[Lateness]:
    shares = np.array([gap_share(rank, FEWEST_STRETCHES) for rank in stage])
    above = shares - (usual := lower_median(shares))
    known = {rank: late for rank in stage if (late := view.memory.get(("late", rank.number)))} if view.memory else {}
    least = min(LEAST_SLOWER, _overlap.LEAST_SLOWER_BY_GAP * usual)
    long = np.flatnonzero(above > max(least, _SCREEN_DEVIATIONS * spread(shares) * (len(stage) > 2)))
    few = 2 * len(long) < len(stage) or len(stage) == 2
    tested = dict.fromkeys([*(stage[place] for place in long[np.argsort(-above[long])][: _MOST_TESTED * few]), *known])
    if not tested or not usual:
        return
    others = [rank for rank in stage if rank not in tested]
    peers = others[:: math.ceil(len(others) / _PEERS_CONSULTED) or 1]
    paces = [view.paces(rank) for rank in peers]
    if not peers or not all(paces):
        return
    found = ((rank, _test(view, rank, paces, known.get(rank))) for rank in tested)
    longer = {rank: result for rank, result in found if result}
    if not longer:
        return
    span_s = min(span_s for _, span_s in longer.values())
    idle = view.idle_shares([*longer, *peers], span_s)
    waits = max(idle.get(rank, 0) for rank in longer) - max(idle.get(rank, 1) for rank in peers)
    for rank, (excess, span_s) in longer.items():
        if late := _weigh(view, rank, peers, excess, span_s, waits):
            yield late


def _test(view: View, rank: Rank, usual: list[Any], known: Lateness | None) -> tuple[Excess, float] | None:
    """By what part its gap is longer than its peers', and for how many seconds it has been."""
    if (own := view.paces(rank)) is None:
        return None
    count = min(len(paces.steps) for paces in (own, *usual))
    gaps_s = np.array([(paces.longest_gap_s / np.maximum(paces.steps, 1))[-count:] for paces in (own, *usual)]).T
    table, seconds = gaps_s / np.maximum(gaps_s.max(axis=1, keepdims=True), 1e-9), own.clock_s[-count:]
    excess = next((one for one in excesses(table, seconds, len(view.job.ranks)) if one.column == 0), None)
    if excess is None and known and known.by_gap:
        excess = persists(table, known.excess, covering(seconds, view.now - known.since))
    return (excess, float(seconds[-excess.stretches :].sum())) if excess else None


def _weigh(view: View, rank: Rank, peers: list[Rank], excess: Excess, span_s: float, waits: float) -> Lateness | None:
    """`waits` is the share of time by which its peers all wait longer than the latest rank with a long gap."""
    known: Lateness | None = view.memory.get(("late", rank.number))
    since = rank.vitals.paces[-1].at - span_s
    own, usual = usual_step(rank, since), _overlap.typical_step(peers, since)
    members = [member for member in rank.members.values() if member.communicator in view.alike]
    if own is None or usual is None or not members:
        return None
    member = max(members, key=lambda member: member.communicator.size)
    pause = (own.longest_gap_s - usual.longest_gap_s) / own.clock_s
    # A peer's longest operation may have been another one, and then its wait for the pause shows only in part.
    waited_for = (usual.longest_operation_s - own.longest_operation_s) / own.clock_s >= pause / 2
    own_waits = max(own.idle_s - usual.idle_s, 0) / own.clock_s
    slower = _overlap.slower_by_gap(own, usual, own_waits) if own_waits else 0.0
    # A rank that is slower throughout keeps its peers waiting far longer than one pause would.
    cost = max(pause * waited_for, min(slower, waits) if waits > 4 * pause else 0)
    if cost < LEAST_SLOWER / (2 if known else 1):
        return None
    if not known and excess.share < _overlap.natural_range(view, rank, span_s):
        return None
    if view.waits_on_other_clock(member, span_s) or _overlap.kept_by_partner(view, member, span_s, cost):
        return None
    return Lateness(
        rank=rank,
        communicator=member.communicator,
        peers=peers,
        excess=excess,
        cost=cost,
        since=min(since, known.since if known else math.inf),
        anchor=known.anchor if known else f"step:{rank.steps - int(span_s / own.clock_s)}:late",
        span_s=span_s,
        idle=(own.longest_gap_s / own.clock_s, usual.longest_gap_s / own.clock_s),
        overlapped=True,
        by_gap=True,
        certain=not view.may_wait_unseen(member, span_s),
    )
