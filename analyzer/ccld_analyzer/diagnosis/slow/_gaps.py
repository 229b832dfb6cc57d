"""A rank that pauses once in each step, as in its loader, where operations overlap computation.

Under FSDP nearly every rank has an operation running nearly all the time, so such a pause hardly shows in its time
outside operations. It shows in each step's longest gap between them, and as its peers' longest wait.
"""

import math
from collections.abc import Iterator

import numpy as np

from ...state._job import Rank
from . import _overlap
from ._lateness import LEAST_SLOWER, Lateness, deviations_apart
from ._statistics import FEWEST_STRETCHES, Excess, excesses, lower_median, persists, spread
from ._view import View, covering, mean_step

_PEERS_CONSULTED = 8
_MOST_TESTED = 64


def find_long_gaps(view: View) -> list[Lateness]:
    stages = (stage for stage in view.stages if len(stage) > 1 and _overlap.overlaps(stage[0]))
    return [late for stage in stages for late in _in_stage(view, stage)]


def _in_stage(view: View, stage: list[Rank]) -> Iterator[Lateness]:
    shares = np.array([_gap_share(rank) for rank in stage])
    above = shares - lower_median(shares)
    known = {rank: late for rank in stage if (late := view.memory.get(("late", rank.number)))} if view.memory else {}
    least = max(LEAST_SLOWER, deviations_apart(view) * spread(shares) * (len(stage) > 2))
    long = [stage[place] for place in np.flatnonzero(above >= least)[:_MOST_TESTED]]
    tested = dict.fromkeys([*long * (2 * len(long) < len(stage) or len(stage) == 2), *known])
    if not tested:
        return
    peers = [stage[place] for place in np.argsort(np.abs(above)) if stage[place] not in tested][:_PEERS_CONSULTED]
    usual = [paces for paces in map(view.paces, peers) if paces]
    for rank in tested if usual and len(usual) == len(peers) else ():
        if (own := view.paces(rank)) is None:
            continue
        count = min(len(paces.steps) for paces in (own, *usual))
        table = np.array(
            [(paces.longest_gap_s / np.maximum(paces.clock_s, 1e-6))[-count:] for paces in (own, *usual)]
        ).T
        seconds = own.clock_s[-count:]
        excess = next((one for one in excesses(table, seconds, len(view.job.ranks)) if one.column == 0), None)
        if excess is None and (earlier := known.get(rank)) and earlier.by_gap:
            excess = persists(table, earlier.excess._replace(column=0), covering(seconds, view.now - earlier.since))
        if excess and (late := _weigh(view, rank, peers, excess, float(seconds[-excess.stretches :].sum()))):
            yield late


def _gap_share(rank: Rank) -> float:
    paces = rank.vitals.paces
    if len(paces) <= FEWEST_STRETCHES:
        return 0.0
    first, last = paces[-1 - FEWEST_STRETCHES], paces[-1]
    return (last.longest_gap_s - first.longest_gap_s) / max(last.clock_s - first.clock_s, 1e-6)


def _weigh(view: View, rank: Rank, peers: list[Rank], excess: Excess, span_s: float) -> Lateness | None:
    known: Lateness | None = view.memory.get(("late", rank.number))
    since = rank.vitals.paces[-1].at - span_s
    own, usual = mean_step(rank, since), _overlap.typical_step(peers, since)
    members = [member for member in rank.members.values() if member.communicator in view.alike]
    if own is None or usual is None or not members:
        return None
    member = max(members, key=lambda member: member.communicator.size)
    waited = (usual.longest_operation_s - own.longest_operation_s) / own.clock_s
    # A peer's longest operation may have been another one, and then the wait shows only in part.
    if waited < excess.share / 2 or excess.share < LEAST_SLOWER / (2 if known else 1):
        return None
    if view.waits_on_other_clock(member, span_s) or _overlap.kept_by_partner(view, member, span_s, excess.share):
        return None
    return Lateness(
        rank=rank,
        communicator=member.communicator,
        peers=peers,
        excess=excess,
        cost=excess.share,
        since=min(since, known.since if known else math.inf),
        anchor=known.anchor if known else f"step:{rank.steps - int(span_s / own.clock_s)}:late",
        span_s=span_s,
        idle=(own.longest_gap_s / own.clock_s, usual.longest_gap_s / own.clock_s),
        overlapped=True,
        by_gap=True,
        certain=not view.may_wait_unseen(member, span_s),
    )
