"""Late ranks by the longest gap between operations in each step, where operations overlap computation.

Under FSDP, every rank but the very slowest has an operation running nearly all the time. So the time outside
operations hides a pause in the loader, and all but one of a slow host's ranks. The longest gap shows both.
"""

import math
from collections.abc import Iterator

import numpy as np

from ...state.columns import Column, marked
from ...state.ranks import Rank
from ...state.vitals import MAX_READINGS
from . import _overlap
from ._lateness import LEAST_SLOWER, Lateness
from ._spending import idle_shares, may_wait_unseen, waits_on_other_clock
from ._statistics import (
    FEWEST_STRETCHES,
    Excess,
    Suspicion,
    confirmed,
    covering,
    lower_medians,
    persists,
    spreads,
    suspicions,
    worst,
)
from ._view import View, rows_of, usual_step

_PEERS_CONSULTED = 8
# In one review, besides what is known: ranks, and the stages that they may be of.
_MOST_TESTED, _MOST_STAGES = 24, 8
_SCREEN_DEVIATIONS = 3.0


def find_long_gaps(view: View) -> list[Lateness]:
    tested = (one for stages in view.stages if stages.shape[1] > 1 for one in _screened(view, stages))
    return [late for stage, places in tested for late in _in_stage(view, stage, places)]


def _screened(view: View, stages: Column) -> Iterator[tuple[Column, Column]]:
    """Those of these stages that have ranks to be tested, each with those ranks' places in it."""
    if not len(stages := stages[_overlap.overlapping(view, stages[:, 0])]):
        return
    size, shares = stages.shape[1], _overlap.gap_shares(view, stages.ravel(), FEWEST_STRETCHES).reshape(stages.shape)
    above = shares - (usual := lower_medians(shares))
    least = np.minimum(LEAST_SLOWER, _overlap.LEAST_SLOWER_BY_GAP * usual)
    long = above > np.maximum(least, _SCREEN_DEVIATIONS * spreads(above) * (size > 2))
    known = (view.known_late & ~view.postponed)[stages]
    if not (long | known).any():
        return
    few = (2 * long.sum(axis=1, keepdims=True) < size) | (size == 2)
    scores = np.where(long & few & (usual > 0) & ~view.postponed[stages], above, 0)
    chosen = [place for place in worst(scores.max(axis=1), _MOST_STAGES).tolist() if scores[place].any()]
    for place in sorted({*chosen, *np.flatnonzero((known & (usual > 0)).any(axis=1)).tolist()}):
        new = worst(scores[place], min(_MOST_TESTED // max(len(chosen), 1), int(np.count_nonzero(scores[place]))))
        known[place, new] = False
        yield stages[place], np.append(new, known[place].nonzero()[0])


def _in_stage(view: View, stage: Column, tested: Column) -> Iterator[Lateness]:
    others = stage[~marked(tested, len(stage)) & ~view.postponed[stage]]
    peers = others[:: math.ceil(len(others) / _PEERS_CONSULTED) or 1]
    if not len(peers) or not (longer := dict(_longer(view, stage[tested], peers))):
        return
    span_s = min(span_s for _, span_s in longer.values())
    idle = idle_shares(view, np.append(rows_of(longer), peers), span_s)
    waits = float(np.fmax(idle[: len(longer)], 0).max() - np.where(np.isnan(idle), 1, idle)[len(longer) :].max())
    for rank, (excess, span_s) in longer.items():
        if late := _weigh(view, rank, view.job.rank_table.at(peers), excess, span_s, waits):
            yield late


def _longer(view: View, tested: Column, peers: Column) -> Iterator[tuple[Rank, tuple[Excess, float]]]:
    """Those whose gap is longer than their peers', with by what part, and for how many seconds it has been."""
    paces, lengths = view.paces(np.append(tested, peers), MAX_READINGS)
    count, gaps_s = len(tested), paces.longest_gap_s / np.maximum(paces.steps, 1)
    lengths = np.minimum(lengths[:count], lengths[count:].min())
    tables = np.empty((count, gaps_s.shape[1], 1 + len(peers)))
    tables[..., 0], tables[..., 1:] = gaps_s[:count], gaps_s[count:].T
    tables /= np.maximum(np.maximum(gaps_s[:count], gaps_s[count:].max(axis=0)), 1e-9)[..., None]
    found = suspicions(tables, paces.clock_s[:count], lengths, np.ones(count))
    suspected = {one.table: one for one in map(Suspicion._make, found.tolist()) if one.column == 0}
    for place, (rank, length) in enumerate(zip(view.job.rank_table.at(tested), lengths.tolist(), strict=True)):
        table, seconds = tables[place, :length][::-1], paces.clock_s[place, :length][::-1]
        known: Lateness | None = view.memory.get(("late", rank.number))
        excess = confirmed(table, seconds, suspected[place], len(view.job.ranks)) if place in suspected else None
        if excess is None and length and known and known.by_gap:
            excess = persists(table, known.excess, covering(seconds, view.now - known.since))
        if excess:
            yield rank, (excess, float(seconds[-excess.stretches :].sum()))


def _weigh(view: View, rank: Rank, peers: list[Rank], excess: Excess, span_s: float, waits: float) -> Lateness | None:
    """`waits` is the share of time by which its peers all wait longer than the latest rank with a long gap."""
    known: Lateness | None = view.memory.get(("late", rank.number))
    if not known and excess.share < _overlap.natural_range(view, rank, span_s):
        return None
    since = rank.paces[-1].at - span_s
    own, usual = usual_step(rank, since), _overlap.typical_step(peers, since)
    members = [member for member in rank.members.values() if view.alike[member.communicator.row]]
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
    if waits_on_other_clock(view, member, span_s) or _overlap.kept_by_partner(view, member, span_s, cost):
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
        weighed_at=view.now,
        idle=(own.longest_gap_s / own.clock_s, usual.longest_gap_s / own.clock_s),
        overlapped=True,
        by_gap=True,
        certain=not may_wait_unseen(view, member, span_s),
    )
