"""Stores standstills: the unfinished operations and last calls that a rank reports when it goes quiet."""

import re
from collections.abc import Iterator

import numpy as np

from .columns import Column, distinct, marked, run_starts
from .job import Job
from .members import NO_CALL, Condition
from .operations import CALL, PENDING, RECEIVE, Trait, is_rooted

_MAX_PENDING = 512  # of a rank; an agent sends at most 384
# Once a rank has more calls for each communicator than the second number, each is cut to the first number.
CALLS_KEPT, _MAX_CALLS = 48, 64
_FAILED, _DEFERRED, _UNTRUSTED = int(Trait.FAILED), int(Trait.DEFERRED), int(Trait.UNTRUSTED)
# The exceptions with which a future hands a failed operation on to the training thread.
_PASSED_ON = re.compile(r"CheckpointException|RuntimeError|Dist\w*Error")


def add_standstills(job: Job, quiet: Column, members: Column, pending: Column) -> None:
    """Mark ranks as quiet, and replace their pending operations with `pending`, which has rows of PENDING.

    `quiet` has the ranks' rows, and `members` has the row of each operation's member.
    """
    ranks, table = job.rank_table, job.member_table
    own = np.flatnonzero(marked(quiet, len(ranks) + 1)[table.rank])
    table.has_pending[own], table.first_pending_call[own], table.receives_from_any[own] = False, NO_CALL, False
    flags, started, owners = pending["flags"].copy(), pending["started"].copy(), table.rank[members]
    table.has_pending[members] = True
    table.receives_from_any[members[(pending["function"] == RECEIVE) & (pending["peer"] < 0)]] = True
    shown = (flags & _UNTRUSTED == 0) & (pending["call"] > 0)
    np.minimum.at(table.first_pending_call, members[shown], pending["call"][shown])
    failed, holding = flags & _FAILED != 0, flags & _DEFERRED == 0
    ranks.is_quiet[quiet] = True
    of_step = table.condition[members] & int(Condition.BACKGROUND) == 0
    # A background thread's failure is the rank's only if the rank has not survived it.
    for place in np.flatnonzero(failed & ~of_step).tolist():
        rank = ranks.views[owners[place]]
        of_step[place] = ranks.timed_out[rank.row] or (rank.dead and bool(_PASSED_ON.fullmatch(rank.exception)))
    ranks.running[quiet] = np.bincount(owners[started & holding & of_step], minlength=len(ranks))[quiet]
    ranks.unstarted[quiet] = marked(owners[~started & of_step], len(ranks))[quiet]
    ranks.failing[quiet] = marked(owners[failed & of_step], len(ranks))[quiet]
    for rank in ranks.at(quiet):
        rank.pending_rows = rank.active_rows = b""
    for row, packed in _by_rank(owners, pending):
        ranks.views[row].pending_rows += packed[: _MAX_PENDING * PENDING.itemsize]
    active = (started | failed) & holding
    for row, packed in _by_rank(owners[active], pending.compress(active)):
        ranks.views[row].active_rows += packed[: _MAX_PENDING * PENDING.itemsize]


def note_calls(job: Job, members: Column, calls: Column) -> None:
    """Store rows of CALL as their ranks' last calls. `members` has the row of each call's member."""
    table, views = job.communicator_table, job.rank_table.views
    for row, packed in _by_rank(job.member_table.rank[members], calls):
        rank = views[row]
        if len(rank.call_rows) + len(packed) > _MAX_CALLS * CALL.itemsize * len(rank.members):
            rank.call_rows = _newest(rank.call_rows + packed, list(rank.members))
        else:
            rank.call_rows += packed
    communicators, numbers = job.member_table.communicator[members], calls["call"].copy()
    beyond = numbers > table.compared[communicators]
    job.first_seen.add(communicators[beyond], calls.compress(beyond))
    rooted = is_rooted(calls["function"])
    job.member_table.may_finish_early[members[rooted | (calls["flags"] & int(Trait.ASYNC) != 0)]] = True
    # A call that a CUDA graph captured runs again with each replay, so it has no last number.
    lasts = np.where(calls["flags"][rooted] & int(Trait.CAPTURED), NO_CALL, numbers[rooted])
    np.maximum.at(table.rooted, communicators[rooted], lasts)
    for communicator in table.at(distinct(communicators[table.diverged[communicators]])):
        for divergence in communicator.divergences:
            for member in filter(None, map(communicator.members.get, list(divergence.unanswered))):
                divergence.learn(member.local_rank, member.last_calls.values(), answer=False)


def _by_rank(owners: Column, rows: Column) -> Iterator[tuple[int, bytes]]:
    """Yield each rank's row, with the bytes of the rows that it owns."""
    if not len(rows):
        return
    starts = np.flatnonzero(run_starts(owners))
    if len(distinct(owners[starts])) < len(starts):
        order = owners.argsort(kind="stable")
        owners, rows = owners[order], rows.take(order)
        starts = np.flatnonzero(run_starts(owners))
    packed, bounds = rows.view(np.uint8).data, (np.append(starts, len(rows)) * rows.itemsize).tolist()
    for row, first, end in zip(owners[starts].tolist(), bounds, bounds[1:], strict=False):
        yield row, bytes(packed[first:end])


def _newest(packed: bytes, numbers: list[int]) -> bytes:
    rows = np.frombuffer(packed, CALL)
    order = rows["communicator"].argsort(kind="stable")
    communicators = rows["communicator"][order]
    later = communicators.searchsorted(communicators, "right") - np.arange(len(rows))
    return rows.take(order[(later <= CALLS_KEPT) & np.isin(communicators, numbers)]).tobytes()
