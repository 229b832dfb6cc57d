"""The rule for ranks that compute longer than their peers.

Over the same operations, such a rank spends the most time outside operations, and waits least. A rank that is late
only because it waited for another spent that time inside an operation, so this rule does not name it.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...state.columns import Column, marked
from ...state.ranks import Communicator, Rank
from .measures import overlap
from .measures.candidates import find_candidates, idle_table
from .measures.excess import LASTING_S, MIN_SHARE, Candidate, Excess, excesses
from .measures.lateness import MIN_SLOWER, Lateness, earliest, open_lateness
from .measures.statistics import Shares, lower_median, sample
from .measures.time_shares import idle_shares, may_wait_unseen, waits_on_other_clock
from .measures.view import MAX_REASSESSED, MAX_STAGE_SAMPLE, View, latest, rows_of, start_of

# If overlap is unknown, a healthy GPU can seem to cost up to this much.
_UNKNOWN_OVERLAP_COST = 0.15
_PEERS_SAMPLED = 5
# Maps a stage and the log2 of a span to the span that was sampled, and the ranks' shares of it outside operations.
_StageSamples = dict[tuple[int, int], tuple[float, Shares]]


def find_slower_than_peers(view: View, explained: Column) -> list[Lateness]:
    """Return the ranks that are slower than their peers. `explained` is a mask of ranks that need no test."""
    tested, untested = find_candidates(view, explained | view.postponed)
    known: dict[Communicator, list[Lateness]] = {}
    for late in view.remembered[:MAX_REASSESSED]:
        if not (late.by_gap or late.recurs) and late.communicator and late.communicator.members:
            known.setdefault(late.communicator, []).append(late)
    worst: dict[Rank, Lateness] = {}
    for one in sorted((one for one in tested | known if view.comparable[one.row]), key=lambda one: one.row):
        for late in _late_members(view, one, tested.get(one, []), known.get(one, [])):
            worst[late.rank] = max(worst.get(late.rank, late), late, key=lambda late: (late.certain, late.cost))
    if not worst:
        return []
    # Untested candidates count as late, so that a few ranks out of many late ones never look like outliers.
    counts = np.bincount(view.stage_of[marked(np.append(rows_of(worst), untested), len(view.job.ranks))])
    samples: _StageSamples = {}
    placed = (_check_in_stage(view, late, samples, counts[view.stage_of[rank.row]]) for rank, late in worst.items())
    return list(filter(None, placed))


def _late_members(view: View, group: Communicator, new: list[Candidate], known: list[Lateness]) -> Iterator[Lateness]:
    (table, seconds, scale), windows = idle_table(view, group), latest(group)
    middles = windows.ended_at - windows.seconds / 2
    earlier = [(late.excess, int(np.count_nonzero(middles > late.start.since))) for late in known]
    for excess in excesses(table, seconds, len(view.job.ranks), new, earlier, scale):
        if late := _assess(view, group, excess, seconds, scale):
            yield late


def _assess(view: View, communicator: Communicator, excess: Excess, seconds: Shares, scale: float) -> Lateness | None:
    """Return a member's lateness, or None if its excess time costs too little or was spent waiting for another rank."""
    history, member, count = communicator.history, communicator.members[excess.column], excess.windows
    compared, weights = np.append(excess.column, excess.typical), 1 / count / seconds[-count:]
    elapsed, busy, idle = (weights @ one[-count:, compared] for one in (history.elapsed, history.busy, history.idle))

    def above_peers(shares: Shares) -> float:
        return float(shares[0] - shares[1:].mean())

    # Only time that its peers waited is a cost. A broadcast's root that runs ahead has not waited.
    cost = excess.share - max(above_peers(elapsed), 0)
    span_s, start = excess.span_s, start_of(communicator, count)
    if waits_on_other_clock(view, member, span_s):
        return None
    peers = [communicator.members[int(column)].rank for column in excess.typical[:_PEERS_SAMPLED]]
    known = open_lateness(view, member.rank)
    windows = latest(communicator, count)
    operations = max(windows.operations.sum() / max(windows.steps.sum(), 1), 1)
    # The agent has just started, or is of a release that does not report which operations overlap.
    overlap_unknown = windows.steps.any() and operations > 1.5 and len(member.rank.paces) < 3
    if overlap_unknown and (member.rank.pace_reader or cost < _UNKNOWN_OVERLAP_COST):
        return known
    certain = not may_wait_unseen(view, member, span_s)
    overlapped = overlap.overlapping(view, rows_of([member.rank])).item()
    # Under overlap, a rank that waited elsewhere has less of its time covered by operations than its peers.
    elsewhere = overlap.waited_elsewhere(view, member, peers, span_s)
    if view.in_pipeline(member.rank):
        elsewhere = max(elsewhere, above_peers(elapsed - idle - busy))
    if overlapped:
        proven = overlap.proven_cost(member.rank, peers, start.since, cost, -above_peers(busy) / operations, elsewhere)
        forgotten = start.since < member.rank.paces[0].at + LASTING_S
        if forgotten and known and known.communicator is communicator and known.overlapped and not known.by_gap:
            # The readings from before the lateness are gone, so reuse the cost that they proved.
            proven = max(proven, cost * known.cost / known.excess.share)
        cost = min(cost, proven)
        if overlap.delayed_by_other_rank(view, member, span_s, cost):
            return None
    elif not member.rank.paces and communicator.gpu_clock and (overlap_unknown or elsewhere >= MIN_SHARE):
        certain = False  # overlap may distort the times
    own, usual = float(idle[0]), float(idle[1:].mean())
    min_cost = max(scale * MIN_SHARE, MIN_SLOWER * ((overlap.computing(own) if overlapped else own) - cost))
    if cost < (min_cost / 2 if known else min_cost):
        return None
    return Lateness(
        rank=member.rank,
        communicator=communicator,
        peers=peers,
        excess=excess,
        cost=min(float(cost), 1.0),
        start=earliest(start, known) if count == len(seconds) else start,
        assessed_at=view.now,
        idle=(own, usual),
        overlapped=overlapped,
        certain=certain,
    )


def _check_in_stage(view: View, late: Lateness, samples: _StageSamples, count: int) -> Lateness | None:
    """Compare a late rank with its whole stage, where `count` are late. Beside one fast rank, any other looks slow."""
    known = open_lateness(view, late.rank)
    if known and known.grounds:
        return late
    stage, label = view.stage(late.rank.row), view.stage_of[late.rank.row]
    if late.cost < 2 * MIN_SHARE and view.in_pipeline(late.rank) and not known:
        # In a light stage, the wait for a heavier stage absorbs a little lateness.
        firsts = np.concatenate([stages[:, 0] for stages in view.stages])
        others = sample(firsts[view.stage_of[firsts] != label], MAX_STAGE_SAMPLE)
        if (idle_shares(view, others, late.excess.span_s) > late.idle[0] + late.cost).any():
            return None
    if len(stage) <= 2:
        return late
    # Spans within a factor of two share one sample of the stage, which may have thousands of ranks.
    key = label, math.floor(math.log2(late.excess.span_s))
    if key not in samples:
        shares = idle_shares(view, sample(stage, MAX_STAGE_SAMPLE), late.excess.span_s)
        samples[key] = late.excess.span_s, shares[~np.isnan(shares)]
    span_s, shares = samples[key]
    if not len(shares) or math.isnan(idle := idle_shares(view, rows_of([late.rank]), span_s).item()):
        return None
    above, own = shares - lower_median(shares), idle - lower_median(shares)
    if own < late.excess.share / 2:
        return None
    # If half of the ranks look slow, the other half may just be fast.
    if late.overlapped:  # then the idle shares of waiting ranks say little
        return replace(late, outlier=2 * count < len(stage))
    return replace(late, outlier=bool(2 * (above >= own / 2).sum() < len(shares)))
