"""Measures the shares of recent time that ranks spent inside and outside operations."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ....state.columns import Column
from ....state.history import MAX_WINDOWS, WINDOW_S, Cohort
from ....state.ranks import Member
from .statistics import MIN_WINDOWS, Shares, among_first, coverings
from .view import View

# Time in operations on the other clock (host or GPU) looks like computation. Above this share, it misleads.
_OTHER_CLOCK_SHARE = 0.05


class Timelines(NamedTuple):
    """Each rank's share of every window outside operations, and the windows' lengths. A row per rank, newest first."""

    idle: Shares
    seconds: Shares
    lengths: Column  # 0 for a rank that has none


def windows_in(span_s: float) -> int:
    """Return the most windows that `span_s` can need. A member's windows may be shorter than its communicator's."""
    return min(int(span_s / WINDOW_S) + MIN_WINDOWS, MAX_WINDOWS)


def timelines(view: View, ranks: Column, limit: int = MAX_WINDOWS) -> Timelines:
    """Read each rank's timeline from its longest history, or from its steps if its pipeline has no collectives."""
    members, lengths = view.timing_members[ranks], np.zeros(len(ranks), np.intp)
    idle, seconds = np.zeros((2, len(ranks), limit), np.float32)
    timed, untimed = (members >= 0).nonzero()[0], (members < 0).nonzero()[0]
    for cohort, which, cells, counts in _cells(view, members[timed], limit):
        own = timed[which]
        idle[own], seconds[own], lengths[own] = cohort.idle.take(cells), cohort.elapsed.take(cells), counts
    if len(untimed := untimed[view.paced(ranks[untimed])] if len(untimed) else untimed):
        paces, lengths[untimed] = view.paces(ranks[untimed], limit)
        count = paces.idle_s.shape[1]
        idle[untimed, :count], seconds[untimed, :count] = paces.idle_s, paces.clock_s
    return Timelines(idle / np.maximum(seconds, 1e-6), seconds, np.minimum(lengths, limit))


def idle_shares(view: View, ranks: Column, span_s: float) -> Shares:
    """Return each rank's share of the last `span_s` outside any operation, or NaN if that is unknown."""
    idle, seconds, lengths = timelines(view, ranks, windows_in(span_s))
    counts = coverings(seconds, lengths, span_s)
    return np.asarray((idle * among_first(counts, idle)).sum(axis=1) / np.where(counts, counts, np.nan))


def busy_shares(view: View, members: Column, span_s: float) -> Shares:
    """Return each member's share of the last `span_s` inside operations of its communicator, which must be fresh."""
    shares = np.zeros(len(members))
    for cohort, which, cells, lengths in _cells(view, members, windows_in(span_s)):
        seconds = cohort.elapsed.take(cells)
        inside = among_first(coverings(seconds, lengths, span_s), seconds)
        busy_s, elapsed_s = ((part * inside).sum(axis=1) for part in (cohort.busy.take(cells), seconds))
        shares[which] = busy_s / np.maximum(elapsed_s, 1e-6)
    return shares


def may_wait_unseen(view: View, member: Member, span_s: float) -> bool:
    """Return whether the member's rank may have waited in an operation whose time is missing from its totals."""
    rank = member.rank
    others = (one for one in rank.members.values() if (one is not member or one.followed) and one.communicator.size > 1)
    return rank.incomplete or rank.bypasses or any(other.unseen_at > view.now - span_s / 2 for other in others)


def waits_on_other_clock(view: View, member: Member, span_s: float) -> bool:
    """Return whether the rank waits where this member's clock is blind: a GPU's misses gloo, and a host's NCCL."""
    gpu_clock = member.communicator.gpu_clock
    others = [other.row for other in view.fresh_members(member.rank) if other.communicator.gpu_clock != gpu_clock]
    return bool(others and busy_shares(view, np.array(others), span_s).max() > _OTHER_CLOCK_SHARE)


def _cells(view: View, members: Column, limit: int) -> Iterator[tuple[Cohort, Column, Column, Column]]:
    """Yield each cohort, which of the members are in it, the indices of their last windows, and their counts."""
    table, communicators = view.job.communicator_table, view.job.member_table.communicator[members]
    sizes = table.size[communicators]
    for size in set(sizes.tolist()):
        cohort, which = table.cohorts[size], (sizes == size).nonzero()[0]
        places = cohort.recent(table.history[communicators[which]], limit)
        cells = places * size + view.job.member_table.local_rank[members[which], None]
        yield cohort, which, cells, view.lengths[communicators[which]]
