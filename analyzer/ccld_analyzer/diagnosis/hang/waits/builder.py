"""Builds the wait-for graph: matches up the ranks' unfinished operations, and finds the members missing from each."""

import functools

import numpy as np

from ....state.answers import GpuUse
from ....state.columns import Column, marked, run_starts, spans
from ....state.job import Job
from ....state.members import LOCAL_RANK_BITS, Condition, peer_keys
from ....state.operations import PENDING, RECEIVE, SEND, Operation, Trait, is_rooted, operations
from ...wording import listed
from .early_transfers import harmless_transfers
from .gpu_use import using
from .graph import Graph, Held, Lacked, Wait
from .holds import CALL, EXECUTION, TRANSFER, Holds, find_holds, min_over_members
from .joins import add_guesses, add_joins

_COUNTED_BY = {EXECUTION: "execution", CALL: "call", TRANSFER: "transfer"}


def wait_graph(job: Job, now: float, *, background: bool = False) -> Graph:
    """Build the graph of the training threads' waits, or with `background` that of the other threads'."""
    graph, ranks = Graph(job), job.rank_table
    # A stopped rank would not move even if its operations ended.
    resting = ranks.is_quiet & ~ranks.silent(now) & ~ranks.stopped
    if resting.any():
        idle = using(job, now, GpuUse.IDLE, resting)
        if job.communicators and len((holds := _of_threads(job, find_holds(job, resting, idle), background)).member):
            _add_operations(graph, holds, now)
        if background:
            _time_by_members(graph)
        else:
            add_joins(graph, resting)
            add_guesses(graph, now, resting)
    return graph


def _of_threads(job: Job, holds: Holds, background: bool) -> Holds:
    """Return the holds of training threads, or those of background threads."""
    members = job.member_table
    aside = members.has(Condition.BACKGROUND)[holds.member]
    aside &= ~(holds.has(Trait.FAILED) & job.rank_table.failing[members.rank[holds.member]])
    if background:  # a thread may have survived a failure, as when a peer has finished
        return holds.take(np.flatnonzero(aside & ~holds.has(Trait.FAILED)))
    return holds.take(np.flatnonzero(~aside)) if aside.any() else holds


def _time_by_members(graph: Graph) -> None:
    """Count a background wait only since its communicator last moved, as it may while its ranks are quiet."""
    members, table = graph.job.member_table, graph.job.communicator_table
    if len(graph.waits):
        still_s = np.append(graph.job.rank_table.received_at, np.inf)[members.rank] - members.moved_at
        since_s = table.over(np.minimum, still_s)[graph.waits.communicator]
        graph.waits.waited_s[:] = np.minimum(graph.waits.waited_s, since_s)


def _add_operations(graph: Graph, holds: Holds, now: float) -> None:
    job, members, ranks = graph.job, graph.job.member_table, graph.job.rank_table
    holds, waits, firsts = _grouped(job, holds)
    shared = members.communicator[firsts.member]
    lacked, unknown = _lacked(job, firsts, now)
    owners = members.rank[holds.member]
    kept = _is_held(job, holds, waits, lacked, unknown)
    holds, waits, owners = holds.take(np.flatnonzero(kept)), waits[kept], owners[kept]
    failed = holds.has(Trait.FAILED) | (ranks.dead & ranks.transport_failed)[owners]
    unlaunched = ~holds.seen & (members.submitted[holds.member] < members.calls[holds.member])
    connecting = ranks.calling[owners] & (unlaunched | ~job.communicator_table.gpu_clock[shared[waits]])
    held = Held(waits, owners, holds.seen & ~failed & _is_blocked(job, holds), failed)
    certain, early = marked(waits[holds.seen], len(shared)), _may_be_early(job, firsts)
    real = marked(waits, len(shared))
    real &= ~harmless_transfers(job, now, firsts, real & certain & early, held, lacked)

    table, rows = graph.waits, np.cumsum(real) - 1
    table.extend(int(real.sum()))
    firsts = firsts.take(np.flatnonzero(real))
    table.communicator[:], table.unknown[:], table.certain[:] = shared[real], unknown[real], certain[real]
    table.may_be_early[:], table.joining[:] = early[real], marked(waits[connecting], len(real))[real]
    table.collective[:], table.number[:] = firsts.counted_by != TRANSFER, firsts.operation["sequence"]
    table.from_anyone[:] = (firsts.operation["function"] == RECEIVE) & (firsts.operation["peer"] < 0)
    graph.held = Held._make(part[real[held.wait]] for part in held._replace(wait=rows[held.wait]))
    graph.lacked = Lacked._make(part[real[lacked.wait]] for part in lacked._replace(wait=rows[lacked.wait]))
    graph.describe = functools.partial(_describe, job, firsts)
    graph.count()


def _grouped(job: Job, holds: Holds) -> tuple[Holds, Column, Holds]:
    """Group holds by operation. Return them sorted, the operation's index for each, and each operation's first hold."""
    members, rows = job.member_table, holds.operation
    own, other = members.local_rank[holds.member].astype(np.int64), np.clip(rows["peer"], -1, 1 << 20).astype(np.int64)
    senders, receivers = np.where(rows["function"] == SEND, (own, other), (other, own)) + 1
    ends = np.where(holds.counted_by == TRANSFER, senders << LOCAL_RANK_BITS | receivers, 0)
    keys = (members.communicator[holds.member].astype(np.int64) << 2 | holds.counted_by) << 2 * LOCAL_RANK_BITS | ends
    order = np.lexsort((holds.number, keys))
    holds = holds.take(order)
    starts = run_starts(keys[order]) | run_starts(holds.number)
    return holds, np.cumsum(starts) - 1, holds.take(np.flatnonzero(starts))


def _lacked(job: Job, firsts: Holds, now: float) -> tuple[Lacked, Column]:
    """Return the edges from waits to their missing ranks, and for each wait, how many members are unknown."""
    members, table, ranks = job.member_table, job.communicator_table, job.rank_table
    halted = ranks.stopped | ranks.silent(now) | (ranks.dead & ~ranks.failed)
    transfer, shared = firsts.counted_by == TRANSFER, members.communicator[firsts.member]
    unknown = (table.size - table.present)[shared]
    of_transfers, unknown[transfer] = _lacked_by_transfers(job, firsts, np.flatnonzero(transfer), halted, now)
    of_collectives = _lacked_by_collectives(job, firsts, np.flatnonzero(~transfer), halted, unknown)
    lacked = Lacked._make(map(np.append, of_collectives, of_transfers))
    order = lacked.wait.argsort(kind="stable")
    return Lacked._make(part[order] for part in lacked), unknown


def _lacked_by_collectives(job: Job, firsts: Holds, waits: Column, halted: Column, unknown: Column) -> Lacked:
    members, table = job.member_table, job.communicator_table
    shared = members.communicator[firsts.member]
    if (by_call := firsts.counted_by == CALL).any():  # most of these are calls that everybody has made
        waits = waits[(~by_call | (firsts.number > min_over_members(job, members.calls)[shared]))[waits]]
    sizes = table.size[shared[waits]]
    rows, waits = spans(table.first[shared[waits]], sizes), np.repeat(waits, sizes)
    ranks, numbers, by_call = members.rank[rows], firsts.number[waits], by_call[waits]
    absent = (np.where(by_call, members.calls[rows], members.started[rows]) < numbers) & (ranks >= 0)
    inside = ~absent & ~by_call & np.append(halted, False)[ranks]
    if inside.any():
        # A rank that died while it waited for another was a victim, of a timeout or of the launcher.
        incomplete = marked(waits[absent], len(unknown)) | (unknown > 0)
        inside &= (members.completed[rows] < numbers) & ~(incomplete[waits] & job.rank_table.dead[ranks])
    kept = np.flatnonzero(absent | inside)
    queued = absent[kept] & table.gpu_clock[shared[waits[kept]]] & (members.submitted[rows[kept]] >= numbers[kept])
    return Lacked(waits[kept], ranks[kept].astype(np.intp), inside[kept], queued)


def _lacked_by_transfers(job: Job, firsts: Holds, waits: Column, halted: Column, now: float) -> tuple[Lacked, Column]:
    members, table, holds = job.member_table, job.communicator_table, firsts.take(waits)
    shared, named, own = members.communicator[holds.member], holds.operation["peer"], members.local_rank[holds.member]
    peers = table.first[shared] + np.clip(named, 0, table.size[shared] - 1)
    ranks = members.rank[peers]
    known = (named >= 0) & (named < table.size[shared]) & (ranks >= 0)
    _, _, sends, receives = np.append(members.peers.counts, [[0] * 4], 0)[members.peers.find(peer_keys(peers, own))].T
    receives_from_any = members.receives_from_any[peers] & job.rank_table.is_quiet[ranks]
    reached = np.where(
        holds.operation["function"] == SEND, receives_from_any | (receives >= holds.number), sends >= holds.number
    )
    reached |= (members.condition[peers] & int(Condition.PEERS_LOST) != 0) | (holds.number == 0)
    inside = known & reached & halted[ranks]
    if len(asked := np.flatnonzero(inside & ~job.rank_table.silent(now)[ranks])):
        inside[asked] = np.isin(peer_keys(peers[asked], own[asked]), _pending_peers(job, ranks[asked]))
    kept = np.flatnonzero(inside | (known & ~reached))
    unknown = ~known & (named >= 0)
    return Lacked(waits[kept], ranks[kept].astype(np.intp), inside[kept], np.zeros(len(kept), bool)), unknown


def _pending_peers(job: Job, ranks: Column) -> Column:
    """Return the keys of the peers with which these ranks have an unfinished send or receive."""
    ranks = np.flatnonzero(marked(ranks, len(job.ranks)) & job.rank_table.is_quiet)
    packed = [rank.pending_rows for rank in job.rank_table.at(ranks)]
    rows = np.frombuffer(b"".join(packed), PENDING)
    owners, named = np.repeat(ranks, [len(one) // PENDING.itemsize for one in packed]), rows["peer"] >= 0
    return peer_keys(job.members_of(owners[named], rows["communicator"][named]), rows["peer"][named])


def _is_held(job: Job, holds: Holds, waits: Column, lacked: Lacked, unknown: Column) -> Column:
    members, count = job.member_table, len(job.ranks)
    ranks = members.rank[holds.member]
    # If no member is missing, only an operation that is seen running counts as a wait.
    held = holds.seen | (marked(lacked.wait[~lacked.halted], len(unknown)) | (unknown > 0))[waits]
    if len(dead := np.flatnonzero(job.rank_table.dead[ranks])):
        held[dead] &= ~np.isin((waits * count + ranks)[dead], (lacked.wait * count + lacked.rank)[lacked.halted])
    if (posted := holds.has(Trait.ASYNC) & ~holds.has(Trait.FAILED)).any():
        # Any number of ranks may have posted it and gone on. It has ended if all have entered, and some have finished.
        whole = ~marked(lacked.wait, len(unknown)) & (unknown == 0)
        finished = job.communicator_table.over(np.maximum, members.completed)[members.communicator[holds.member]]
        held &= ~(posted & whole[waits] & (finished >= holds.operation["sequence"]))
    return np.asarray(held)


def _is_blocked(job: Job, holds: Holds) -> Column:
    members = job.member_table
    # On a GPU, transfers are often posted early, on a stream of their own.
    alone = (holds.counted_by != TRANSFER) & (job.rank_table.running[members.rank[holds.member]] == 1)
    on_gpu = job.communicator_table.gpu_clock[members.communicator[holds.member]]
    return np.asarray((alone | ~on_gpu) & ~holds.has(Trait.ASYNC))


def _may_be_early(job: Job, holds: Holds) -> Column:
    on_gpu = job.communicator_table.gpu_clock[job.member_table.communicator[holds.member]]
    collective = is_rooted(holds.operation["function"]) | holds.has(Trait.ASYNC)
    # On the host a transfer is seen only once its rank waits for it. A server waits for any rank, and for ever.
    transfer = on_gpu | ~holds.seen | (holds.operation["peer"] < 0)
    early = np.where(holds.counted_by == TRANSFER, transfer, collective) & ~holds.has(Trait.FAILED)
    # The function of a call that NCCL did not report is known only from the member's last calls.
    hidden = np.flatnonzero(holds.counted_by == CALL)
    for row in hidden[job.member_table.may_finish_early[holds.member[hidden]]].tolist():
        operation = _operation(job, holds, row)
        early[row] = operation.rooted or Trait.ASYNC in operation.traits
    return np.asarray(early)


def _operation(job: Job, holds: Holds, row: int) -> Operation:
    (operation,) = operations(holds.operation[row : row + 1])
    if holds.counted_by[row] != CALL:
        return operation
    return job.member_at(holds.member.item(row)).last_call(operation.call) or operation


def _describe(job: Job, firsts: Holds, row: int) -> Wait:
    member, operation = job.member_at(firsts.member.item(row)), _operation(job, firsts, row)
    communicator, number, ends = member.communicator, firsts.number.item(row), [-1, -1]
    name = f"{operation.function} {operation.call or number}"
    if firsts.counted_by[row] == TRANSFER:
        way = 1 if operation.function == "send" else -1
        ends = [member.local_rank, operation.peer][::way]
        name = f"{operation.function} {number}" if operation.peer >= 0 else "a recv from any rank"
        if peer := communicator.members.get(operation.peer):
            sender, receiver = (member.rank, peer.rank)[::way]
            name = f"transfer {number} from {listed([sender])} to {listed([receiver])}"
    anchor = f"{communicator.id:x}:{(_COUNTED_BY[firsts.counted_by.item(row)], number, *ends)}"
    return Wait(communicator, anchor, name, operation)
