"""The rule for late ranks under overlap, which compares the longest gap between operations in each step.

Under FSDP, every rank but the slowest has an operation running nearly all the time. So the time outside operations
hides a pause in the loader, and all but one of a slow host's ranks. The longest gap shows both.
"""

import math
from collections.abc import Iterator

import numpy as np

from ...state.columns import Column, marked
from ...state.ranks import Rank
from ...state.vitals import MAX_READINGS
from .measures import overlap
from .measures.excess import Excess, excesses, screen
from .measures.lateness import MIN_SLOWER, Lateness, earliest, open_lateness, start_by_steps
from .measures.statistics import MIN_WINDOWS, covering, lower_medians, spreads, worst
from .measures.time_shares import idle_shares, may_wait_unseen, waits_on_other_clock
from .measures.view import View, rows_of, usual_step

_PEERS_SAMPLED = 8
# Each review tests at most this many new ranks, from at most this many stages.
_MAX_TESTED, _MAX_STAGES = 24, 8
_SCREEN_DEVIATIONS = 3.0


def find_long_gaps(view: View) -> list[Lateness]:
    tested = (one for stages in view.stages if stages.shape[1] > 1 for one in _screened(view, stages))
    return [late for stage, places in tested for late in _in_stage(view, stage, places)]


def _screened(view: View, stages: Column) -> Iterator[tuple[Column, Column]]:
    """Yield each stage that has ranks worth testing, with the indices of those ranks in it."""
    if not len(stages := stages[overlap.overlapping(view, stages[:, 0])]):
        return
    size, shares = stages.shape[1], overlap.gap_shares(view, stages.ravel(), MIN_WINDOWS).reshape(stages.shape)
    above = shares - (usual := lower_medians(shares))
    minimum = np.minimum(MIN_SLOWER, overlap.MIN_SLOWER_BY_GAP * usual)
    long = above > np.maximum(minimum, _SCREEN_DEVIATIONS * spreads(above) * (size > 2))
    known = (view.known_late & ~view.postponed)[stages]
    if not (long | known).any():
        return
    few = (2 * long.sum(axis=1, keepdims=True) < size) | (size == 2)
    scores = np.where(long & few & (usual > 0) & ~view.postponed[stages], above, 0)
    chosen = [place for place in worst(scores.max(axis=1), _MAX_STAGES).tolist() if scores[place].any()]
    for place in sorted({*chosen, *np.flatnonzero((known & (usual > 0)).any(axis=1)).tolist()}):
        new = worst(scores[place], min(_MAX_TESTED // max(len(chosen), 1), int(np.count_nonzero(scores[place]))))
        known[place, new] = False
        yield stages[place], np.append(new, known[place].nonzero()[0])


def _in_stage(view: View, stage: Column, tested: Column) -> Iterator[Lateness]:
    others = stage[~marked(tested, len(stage)) & ~view.postponed[stage]]
    peers = others[:: math.ceil(len(others) / _PEERS_SAMPLED) or 1]
    if not len(peers) or not (longer := dict(_longer(view, stage[tested], peers))):
        return
    idle = idle_shares(view, np.append(rows_of(longer), peers), min(excess.span_s for excess in longer.values()))
    waits = float(np.fmax(idle[: len(longer)], 0).max() - np.where(np.isnan(idle), 1, idle)[len(longer) :].max())
    for rank, excess in longer.items():
        yield from filter(None, [_assess(view, rank, view.job.rank_table.at(peers), excess, waits)])


def _longer(view: View, tested: Column, peers: Column) -> Iterator[tuple[Rank, Excess]]:
    """Yield the tested ranks whose gap is longer than their peers', each with its excess."""
    paces, lengths = view.paces(np.append(tested, peers), MAX_READINGS)
    count, gaps_s = len(tested), paces.longest_gap_s / np.maximum(paces.steps, 1)
    lengths = np.minimum(lengths[:count], lengths[count:].min())
    tables = np.empty((count, gaps_s.shape[1], 1 + len(peers)))
    tables[..., 0], tables[..., 1:] = gaps_s[:count], gaps_s[count:].T
    tables /= np.maximum(np.maximum(gaps_s[:count], gaps_s[count:].max(axis=0)), 1e-9)[..., None]
    found = screen(tables, paces.clock_s[:count], lengths, np.ones(count))
    for place, (rank, length) in enumerate(zip(view.job.rank_table.at(tested), lengths.tolist(), strict=True)):
        table, seconds = tables[place, :length][::-1], paces.clock_s[place, :length][::-1]
        known, candidates = open_lateness(view, rank), found[(found["table"] == place) & (found["column"] == 0)]
        earlier = []
        if length and known and known.by_gap:
            earlier.append((known.excess, covering(seconds, view.now - known.start.since)))
        for excess in excesses(table, seconds, len(view.job.ranks), candidates.tolist(), earlier):
            yield rank, excess


def _assess(view: View, rank: Rank, peers: list[Rank], excess: Excess, waits: float) -> Lateness | None:
    """Return a rank's lateness, or None if its gap costs too little. `waits` is all its peers' extra waiting."""
    known, span_s = open_lateness(view, rank), excess.span_s
    if not known and excess.share < overlap.natural_range(view, rank, span_s):
        return None
    since = rank.paces[-1].at - span_s
    own, usual = usual_step([rank], since), usual_step(peers, since)
    members = [member for member in rank.members.values() if view.same_work[member.communicator.row]]
    if own is None or usual is None or not members:
        return None
    member = max(members, key=lambda member: member.communicator.size)
    pause = (own.longest_gap_s - usual.longest_gap_s) / own.clock_s
    # A peer's longest operation may be a different one, and then it shows only part of the wait for the pause.
    waited_for = (usual.longest_operation_s - own.longest_operation_s) / own.clock_s >= pause / 2
    own_waits = max(own.idle_s - usual.idle_s, 0) / own.clock_s
    slower = overlap.slower_by_gap(own, usual, own_waits) if own_waits else 0.0
    # A rank that is slower throughout keeps its peers waiting far longer than one pause would.
    cost = max(pause * waited_for, min(slower, waits) if waits > 4 * pause else 0)
    if cost < MIN_SLOWER / (2 if known else 1):
        return None
    if waits_on_other_clock(view, member, span_s) or overlap.delayed_by_other_rank(view, member, span_s, cost):
        return None
    return Lateness(
        rank=rank,
        communicator=member.communicator,
        peers=peers,
        excess=excess,
        cost=cost,
        start=earliest(start_by_steps(rank, span_s, own.clock_s), known),
        assessed_at=view.now,
        idle=(own.longest_gap_s / own.clock_s, usual.longest_gap_s / own.clock_s),
        overlapped=True,
        by_gap=True,
        certain=not may_wait_unseen(view, member, span_s),
    )
