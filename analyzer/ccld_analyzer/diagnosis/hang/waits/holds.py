"""Finds the operations that may block each quiet rank: those seen running, and those that only counters imply."""

from typing import NamedTuple

import numpy as np

from ....state.columns import Column
from ....state.job import Job
from ....state.members import Condition
from ....state.operations import PENDING, RECEIVE, SEND, Trait, is_transfer

# What an operation's number counts.
EXECUTION, CALL, TRANSFER = range(3)
# A root can run ahead of its peers. An uncaptured call with a root explains a lead for this many calls.
_ROOT_REMEMBERED = 48


class Holds(NamedTuple):
    """A row for each communicator member and each operation that may be blocking it."""

    member: Column
    counted_by: Column
    number: Column
    seen: Column  # running, or failing
    operation: Column  # rows of PENDING; an unseen one has only its number, and a transfer's function and peer

    def take(self, rows: Column) -> "Holds":
        return Holds._make(part.take(rows) for part in self)

    def has(self, trait: Trait) -> Column:
        return np.asarray(self.operation["flags"] & int(trait) != 0)


def find_holds(job: Job, resting: Column, idle: Column) -> Holds:
    """Return what may block the quiet ranks, sorted by rank. `idle` marks the ranks whose GPU is idle."""
    members, ranks = job.member_table, job.rank_table
    live = np.append(resting & ~ranks.dead, False).take(members.rank) & ~members.has(Condition.CLOSED)
    # An idle GPU is in no operation, but its host may be inside a call, connecting.
    on_gpu = job.communicator_table.gpu_clock[members.communicator]
    live &= ~(np.append(idle & ~ranks.calling, False).take(members.rank) & on_gpu)
    parts = _seen(job, resting, idle), *_calls(job, live), _replays(job, live), *_transfers(job, live)
    holds = Holds._make(np.concatenate(columns) for columns in zip(*parts, strict=True))
    return holds.take(members.rank[holds.member].argsort(kind="stable"))


def unseen_calls(job: Job, members: Column) -> Column:
    """Return the number of each member's last call that may still be running though no kernel was reported, or 0.

    NCCL reports only the call for some collectives, for all of them at the lowest detail, and while it connects.
    """
    table = job.member_table
    last = np.minimum(table.first_pending_call[members] - 1, table.calls[members])
    hidden = table.condition[members] & int(Condition.CLOSED | Condition.CAPTURED) == 0
    return np.where(hidden & (last > table.settled_call[members]), last, 0)


def min_over_members(job: Job, by_member: Column) -> Column:
    """Return, for each communicator, the smallest value among its known members."""
    known = np.where(job.member_table.rank >= 0, by_member, np.iinfo(np.int64).max)
    return job.communicator_table.over(np.minimum, known)


def _seen(job: Job, resting: Column, idle: Column) -> Holds:
    """Return the operations that are seen running or failing. An unstarted one waits only for its own rank."""
    packed = [rank.active_rows for rank in job.rank_table.at(resting)]
    rows = np.frombuffer(b"".join(packed), PENDING)
    counts = np.fromiter(map(len, packed), np.intp, len(packed)) // PENDING.itemsize
    members = job.members_of(np.repeat(np.flatnonzero(resting), counts), rows["communicator"])
    transfer = is_transfer(rows["function"])
    holds = Holds(members, np.where(transfer, TRANSFER, EXECUTION), rows["sequence"], np.ones(len(rows), bool), rows)
    holds = holds.take(np.flatnonzero(members >= 0))
    return holds.take(np.flatnonzero(~_only_unreported(job, holds, idle)))


def _only_unreported(job: Job, holds: Holds, idle: Column) -> Column:
    """Return a mask of the operations that every other member has finished, so that they block nobody.

    The last member may have finished too. The hook needs the GIL to record that, and a stalled rank may hold the GIL.
    """
    members, table = job.member_table, job.communicator_table
    shared = members.communicator[holds.member]
    alone = (table.present == table.size)[shared] & (~table.gpu_clock[shared] | idle[members.rank[holds.member]])
    alone &= (holds.counted_by == EXECUTION) & ~holds.has(Trait.FAILED)
    if not alone.any():
        return np.asarray(alone)
    fewest = min_over_members(job, members.completed)
    behind = members.completed == fewest[members.communicator]
    others = min_over_members(job, np.where(behind, np.iinfo(np.int64).max, members.completed))
    others = np.where(table.over(np.add, behind.astype(int)) > 1, fewest, others)[shared]
    others = np.where(table.size[shared] > 1, others, members.submitted[holds.member])
    return np.asarray(alone & behind[holds.member] & (others >= holds.number))


def _unseen(members: Column, counted_by: int, numbers: Column, function: int = 0, peers: Column | int = -1) -> Holds:
    rows = np.zeros(len(members), PENDING)
    rows["function"], rows["peer"], rows["call" if counted_by == CALL else "sequence"] = function, peers, numbers
    return Holds(members, np.full(len(rows), counted_by), numbers, np.zeros(len(rows), bool), rows)


def _calls(job: Job, live: Column) -> tuple[Holds, ...]:
    """Return each member's last call whose end is unseen, and its first call that another member has not made."""
    table = job.member_table
    members = np.flatnonzero(live & (table.calls > table.settled_call))
    last = unseen_calls(job, members)
    members, last = members[last > 0], last[last > 0]
    if not len(members):
        return ()
    first = min_over_members(job, table.calls)[table.communicator[members]] + 1
    return _unseen(members[first < last], CALL, first[first < last]), _unseen(members, CALL, last)


def _replays(job: Job, live: Column) -> Holds:
    """Return the operations of replayed CUDA graphs that may block a member.

    A replay makes no call, and may be reported as done while it waits. So only a lead over other members shows a wait.
    """
    table, communicators = job.member_table, job.communicator_table
    members = np.flatnonzero(live & table.has(Condition.CAPTURED) & ~table.has_pending)
    if not len(members):
        return _unseen(members, EXECUTION, members)
    # Count a lead only if it must be a wait. Without kernel events some replays go unreported, and a root runs ahead.
    alike = min_over_members(job, table.has(Condition.CAPTURED) & ~table.has(Condition.CALLS_ONLY)) > 0
    rooted = communicators.rooted > np.maximum(min_over_members(job, table.calls) - _ROOT_REMEMBERED, 0)
    first, shared = min_over_members(job, table.submitted), table.communicator[members]
    leading = (alike & ~rooted)[shared] & (table.submitted[members] > first[shared])
    return _unseen(members[leading], EXECUTION, first[shared[leading]] + 1)


def _transfers(job: Job, live: Column) -> tuple[Holds, ...]:
    """Return each member's last send and receive with each peer, where their starts and ends are not seen."""
    table = job.member_table
    members, peers = table.peers.member, table.peers.peer
    blind = table.condition[members] & int(Condition.UNTRUSTED) != 0
    blind |= (table.timed[members] == 0) & ~table.has_pending[members]
    followed = table.condition[members] & int(Condition.FOLLOWED) != 0
    blind = np.where(followed, job.rank_table.unconfirmed[table.rank[members]], blind)
    rows = np.flatnonzero(live[members] & blind & (peers != table.local_rank[members]))
    counted = ((function, rows[table.peers.counts[rows, way] > 0], way) for way, function in enumerate((SEND, RECEIVE)))
    return tuple(
        _unseen(members[rows], TRANSFER, table.peers.counts[rows, way], function, peers[rows])
        for function, rows, way in counted
        if len(rows)
    )
