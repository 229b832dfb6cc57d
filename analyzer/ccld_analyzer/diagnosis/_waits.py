"""The wait-for graph: ranks point at the operations that hold them, and operations at the ranks that they lack."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import networkx

from ..state._job import Communicator, Condition, Exchanges, Job, Liveness, Member, Rank
from ..state._operations import Operation, Trait
from . import _peers
from ._joins import add_guesses, add_joins
from ._wait import Wait

_ROOTED = ("broadcast", "reduce", "gather", "scatter")


class _Key(NamedTuple):
    counted_by: str
    number: int
    sender: int = -1  # of a transfer, as a local rank
    receiver: int = -1


class _Extremes(NamedTuple):
    """Over a communicator's members."""

    fewest_calls: int
    first_unlaunched: int | None  # where graphs replay: the first execution that some member lacks
    unfinished: Member | None  # the one member that has completed fewer operations than all the others
    completed_by_others: int
    completed_by_any: int


def wait_graph(job: Job, now: float) -> networkx.DiGraph:
    graph = networkx.DiGraph()
    waits: dict[tuple[int, _Key], Wait] = {}
    extremes = functools.cache(_extremes)
    # A stopped rank would not move even if its operations ended.
    resting = [
        rank
        for rank in job.ranks.values()
        if rank.resting and not rank.silent(now) and rank.liveness is not Liveness.STOPPED
    ]
    for rank in resting:
        for member in rank.members.values():
            for key, operation, seen in _holding(member, extremes):
                wait = waits.get((member.communicator.id, key))
                if wait is None:
                    wait = waits[member.communicator.id, key] = _wait(member, key, operation, now)
                    wait.may_be_early = _may_be_early(member, operation, seen)
                # Only what is seen running can be stuck with everybody in it.
                if (rank.dead and rank in wait.halted) or not (seen or wait.absent or wait.unknown):
                    continue
                if Trait.ASYNC in operation.traits and _has_ended_unseen(
                    wait, operation, extremes(member.communicator)
                ):
                    continue
                wait.holders.append(rank)
                wait.certain |= seen
                unlaunched = not seen and member.submitted < member.calls
                wait.joining |= rank.calling and (unlaunched or not member.communicator.gpu_clock)
                if operation.failed or (rank.dead and rank.let_down):
                    wait.failed_on.append(rank)
                elif seen and _is_blocked(member, operation):
                    wait.blocked.add(rank)
    held = [wait for wait in waits.values() if wait.holders]
    _excuse_early_transfers(job, now, held)
    for wait in held:
        graph.add_edges_from((rank, wait) for rank in wait.holders)
        graph.add_edges_from((wait, rank) for rank in wait.absent + wait.halted if wait.holders)
    add_joins(graph, job, resting)
    add_guesses(graph, job, now, resting)
    return graph


def unseen_calls(member: Member) -> int:
    """The last call that may be holding the member although no unfinished operation shows it, or 0.

    NCCL reports only the call for some collectives, for all of them at the lowest detail, and while it connects.
    """
    if member.condition & (Condition.CLOSED | Condition.CAPTURED):
        return 0
    shown = (operation.call for operation in member.pending if Trait.UNTRUSTED not in operation.traits)
    last = min((call - 1 for call in shown if call), default=member.calls)
    return last if last > member.settled_call else 0


def running(rank: Rank) -> list[Operation]:
    pending = (operation for member in rank.members.values() for operation in member.pending)
    return [operation for operation in pending if operation.started and Trait.DEFERRED not in operation.traits]


def _extremes(communicator: Communicator) -> _Extremes:
    members = sorted(communicator.members.values(), key=lambda member: member.completed)
    alone = len(members) == communicator.size and not communicator.gpu_clock
    others = members[1].completed if len(members) > 1 else members[0].submitted
    fewest = min(member.calls for member in members), _first_unlaunched(members)
    return _Extremes(*fewest, members[0] if alone else None, others, members[-1].completed)


def _first_unlaunched(members: list[Member]) -> int | None:
    """None unless a lead is surely a wait. Without kernel events some replays go unreported, and a root runs ahead."""
    alike = all(
        member.condition & (Condition.CAPTURED | Condition.CALLS_ONLY) == Condition.CAPTURED for member in members
    )
    if not alike or any(call.function in _ROOTED for member in members for call in member.last_calls.values()):
        return None
    return min(member.submitted for member in members) + 1


def _holding(member: Member, extremes: Callable[[Communicator], _Extremes]) -> Iterator[tuple[_Key, Operation, bool]]:
    """What may hold a member: each operation's key, the operation, and whether it was seen running."""
    me = member.local_rank
    for operation in member.pending:
        # An operation that has not started waits for its own rank's earlier ones, and for nobody else.
        if Trait.DEFERRED in operation.traits or not (operation.started or operation.failed):
            continue
        if not operation.collective:
            yield _transfer(me, operation.function, operation.peer, operation.sequence), operation, True
        elif not _only_unreported(member, operation, extremes(member.communicator)):
            yield _Key("execution", operation.sequence), operation, True
    if member.rank.dead or Condition.CLOSED in member.condition:
        return
    if last := unseen_calls(member):
        for call in sorted({min(extremes(member.communicator).fewest_calls + 1, last), last}):
            yield _Key("call", call), member.last_calls.get(call, Operation("operation", call=call)), False
    # A replay is no call, and may be reported as done while it waits.
    if Condition.CAPTURED in member.condition and not member.pending:
        first = extremes(member.communicator).first_unlaunched
        if first and member.submitted >= first:
            yield _Key("execution", first), Operation("operation", sequence=first), False
    if Condition.UNTRUSTED in member.condition or (not member.timed and not member.pending):
        for peer, mine in member.peers.items():
            for function, count in (("send", mine.sends), ("recv", mine.receives)):
                if count and peer != me:
                    yield _transfer(me, function, peer, count), Operation(function, peer=peer, sequence=count), False


def _is_blocked(member: Member, operation: Operation) -> bool:
    if member.communicator.gpu_clock:
        # Transfers are often posted early, on a stream of their own.
        return operation.collective and len(running(member.rank)) == 1
    return Trait.ASYNC not in operation.traits


def _may_be_early(member: Member, operation: Operation, seen: bool) -> bool:
    if operation.failed:
        return False
    if operation.collective:
        return operation.function in _ROOTED or Trait.ASYNC in operation.traits
    # On the host a transfer is seen only once its rank waits for it. A server waits for any rank, and for ever.
    return member.communicator.gpu_clock or not seen or operation.peer < 0


def _only_unreported(member: Member, operation: Operation, extremes: _Extremes) -> bool:
    """Every other member has finished it. On the host that takes the GIL to report, which a stalled rank may hold."""
    return not operation.failed and extremes.unfinished is member and extremes.completed_by_others >= operation.sequence


def _has_ended_unseen(wait: Wait, operation: Operation, extremes: _Extremes) -> bool:
    """The same for any number of ranks that posted it and went on: all have entered, and some have finished."""
    whole = not (wait.absent or wait.halted or wait.unknown or operation.failed)
    return whole and extremes.completed_by_any >= operation.sequence


def _transfer(me: int, function: str, peer: int, count: int) -> _Key:
    return _Key("transfer", count, me, peer) if function == "send" else _Key("transfer", count, peer, me)


def _wait(member: Member, key: _Key, operation: Operation, now: float) -> Wait:
    communicator = member.communicator
    anchor = f"{communicator.id:x}:{tuple(key)}"
    if key.counted_by == "transfer":
        return _transfer_wait(Wait(communicator, anchor, "a recv from any rank", operation), member, operation, now)
    wait = Wait(communicator, anchor, f"{operation.function} {operation.call or key.number}", operation)
    wait.unknown = communicator.size - len(communicator.members)
    for other in communicator.members.values():
        if (other.calls if key.counted_by == "call" else other.started) < key.number:
            wait.absent.append(other.rank)
            if communicator.gpu_clock and other.submitted >= key.number:
                wait.queued.add(other.rank)
        elif key.counted_by == "execution" and other.completed < key.number and _was_halted(other.rank, now):
            wait.halted.append(other.rank)
    if wait.absent or wait.unknown:
        # Those that died while they waited for somebody else were victims, of a timeout or of the launcher.
        wait.halted = [rank for rank in wait.halted if not rank.dead]
    return wait


def _transfer_wait(wait: Wait, member: Member, operation: Operation, now: float) -> Wait:
    peer = member.communicator.members.get(operation.peer)
    if peer is None:
        if operation.peer >= 0:
            wait.name, wait.unknown = f"{operation.function} {operation.sequence}", 1
        return wait
    sender, receiver = (member, peer) if operation.function == "send" else (peer, member)
    wait.name = f"transfer {operation.sequence} from rank {sender.rank.number} to rank {receiver.rank.number}"
    if not _has_reached_transfer(peer, member, operation):
        wait.absent.append(peer.rank)
    elif peer.rank.silent(now) or (
        _was_halted(peer.rank, now) and any(other.peer == member.local_rank for other in peer.pending)
    ):
        wait.halted.append(peer.rank)
    return wait


def _has_reached_transfer(peer: Member, member: Member, operation: Operation) -> bool:
    if Condition.PEERS_LOST in peer.condition or not operation.sequence:
        return True
    theirs = peer.peers.get(member.local_rank, Exchanges())
    if operation.function == "recv":
        return theirs.sends_started >= operation.sequence
    from_anyone = any(other.function == "recv" and other.peer < 0 for other in peer.pending)
    return from_anyone or theirs.receives_started >= operation.sequence


def _was_halted(rank: Rank, now: float) -> bool:
    return rank.liveness is Liveness.STOPPED or rank.silent(now) or (rank.dead and not rank.failed)


def _excuse_early_transfers(job: Job, now: float, waits: list[Wait]) -> None:
    """A GPU's open transfer does not keep a rank from a collective that a peer reached with the same one open."""
    transfers: dict[Rank, dict[tuple[str, int, int], Wait]] = {}
    for wait in waits:
        if wait.operation and not wait.collective and wait.may_be_early and wait.certain and len(wait.absent) == 1:
            (holder, *_), (peer,) = wait.holders, wait.absent
            shape = wait.operation.function, wait.operation.sequence, peer.number - holder.number
            transfers.setdefault(holder, {})[shape] = wait
    pipeline_of = _peers.pipelines(job, now) if transfers else {}
    for wait in waits:
        late = [rank for rank in wait.absent if rank in transfers]
        if late and wait.collective and wait.communicator and _peers.do_the_same_work(wait.communicator, pipeline_of):
            harmless = {shape for holder in wait.holders for shape in transfers.get(holder, ())}
            for rank in late:
                for shape in harmless & transfers[rank].keys():
                    transfers[rank][shape].holders.clear()
