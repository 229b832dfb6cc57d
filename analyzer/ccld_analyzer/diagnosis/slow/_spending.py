"""How ranks have lately spent their time. Ranks and members are given by their rows, unless there is only one."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...state.columns import Column
from ...state.history import MAX_STRETCHES, STRETCH_S, Cohort
from ...state.ranks import Member
from ._statistics import FEWEST_STRETCHES, Shares, among_first, coverings
from ._view import View

# A rank that spends this share of its time in operations on the other clock has that time counted as computation.
_OTHER_CLOCK_SHARE = 0.05


class Timelines(NamedTuple):
    """A row for each rank, newest first."""

    idle: Shares
    seconds: Shares
    lengths: Column  # 0 for a rank that has none


def stretches_in(span_s: float) -> int:
    """At most. One member's may be a little shorter than its communicator's."""
    return min(int(span_s / STRETCH_S) + FEWEST_STRETCHES, MAX_STRETCHES)


def timelines(view: View, ranks: Column, most: int = MAX_STRETCHES) -> Timelines:
    """By each one's communicator with the most history, or in a pipeline that has no collectives by its steps."""
    members, lengths = view.timekeepers[ranks], np.zeros(len(ranks), np.intp)
    idle, seconds = np.zeros((2, len(ranks), most), np.float32)
    timed, untimed = (members >= 0).nonzero()[0], (members < 0).nonzero()[0]
    for cohort, which, cells, counts in _cells(view, members[timed], most):
        own = timed[which]
        idle[own], seconds[own], lengths[own] = cohort.idle.take(cells), cohort.elapsed.take(cells), counts
    if len(untimed := untimed[view.paced(ranks[untimed])] if len(untimed) else untimed):
        paces, lengths[untimed] = view.paces(ranks[untimed], most)
        count = paces.idle_s.shape[1]
        idle[untimed, :count], seconds[untimed, :count] = paces.idle_s, paces.clock_s
    return Timelines(idle / np.maximum(seconds, 1e-6), seconds, np.minimum(lengths, most))


def idle_shares(view: View, ranks: Column, span_s: float) -> Shares:
    """Of the time, outside any operation; NaN where that is not known."""
    idle, seconds, lengths = timelines(view, ranks, stretches_in(span_s))
    counts = coverings(seconds, lengths, span_s)
    return np.asarray((idle * among_first(counts, idle)).sum(axis=1) / np.where(counts, counts, np.nan))


def busy_shares(view: View, members: Column, span_s: float) -> Shares:
    """Of the time, inside their communicators' operations. Those are fresh."""
    shares = np.zeros(len(members))
    for cohort, which, cells, lengths in _cells(view, members, stretches_in(span_s)):
        seconds = cohort.elapsed.take(cells)
        inside = among_first(coverings(seconds, lengths, span_s), seconds)
        busy_s, elapsed_s = ((part * inside).sum(axis=1) for part in (cohort.busy.take(cells), seconds))
        shares[which] = busy_s / np.maximum(elapsed_s, 1e-6)
    return shares


def may_wait_unseen(view: View, member: Member, span_s: float) -> bool:
    """The rank may have been kept by another in an operation whose time is missing from its totals."""
    rank = member.rank
    others = (one for one in rank.members.values() if (one is not member or one.followed) and one.communicator.size > 1)
    return rank.incomplete or rank.bypasses or any(other.unseen_at > view.now - span_s / 2 for other in others)


def waits_on_other_clock(view: View, member: Member, span_s: float) -> bool:
    """A GPU's totals do not show waits in gloo, nor the host's those in NCCL."""
    gpu_clock = member.communicator.gpu_clock
    others = [other.row for other in view.fresh_members(member.rank) if other.communicator.gpu_clock != gpu_clock]
    return bool(others and busy_shares(view, np.array(others), span_s).max() > _OTHER_CLOCK_SHARE)


def _cells(view: View, members: Column, most: int) -> Iterator[tuple[Cohort, Column, Column, Column]]:
    """For each cohort: which of them are in it, where its tables have their last stretches, and how many they have."""
    table, communicators = view.job.communicator_table, view.job.member_table.communicator[members]
    sizes = table.size[communicators]
    for size in set(sizes.tolist()):
        cohort, which = table.cohorts[size], (sizes == size).nonzero()[0]
        places = cohort.recent(table.history[communicators[which]], most)
        cells = places * size + view.job.member_table.local_rank[members[which], None]
        yield cohort, which, cells, view.lengths[communicators[which]]
