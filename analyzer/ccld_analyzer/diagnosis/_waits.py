"""The wait-for graph: ranks point at the operations that hold them, and operations at the ranks that they lack."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import networkx

from ..state._job import Communicator, Condition, Exchanges, Job, Liveness, Member, Rank
from ..state._operations import Operation, Trait

_ROOTED = ("broadcast", "reduce", "gather", "scatter")


@dataclass(eq=False)
class Wait:
    """One operation, shared by the members that are in it."""

    communicator: Communicator
    key: tuple[str, int, int, int]  # how it is counted, its number, and for a transfer the two local ranks
    name: str
    holders: list[Rank] = field(default_factory=list)
    absent: list[Rank] = field(default_factory=list)  # members that have not reached it
    halted: list[Rank] = field(default_factory=list)  # members that were stopped or killed inside it
    unknown: int = 0  # members of which nothing is known
    failed_on: list[Rank] = field(default_factory=list)
    certain: bool = False  # it was seen to be running or to fail, and was not just called
    may_be_early: bool = False  # ranks post such an operation ahead of their peers, and go on without waiting

    @property
    def anchor(self) -> str:
        return f"{self.communicator.id:x}:{self.key}"

    @property
    def title(self) -> str:
        return f"{self.name} of {self.communicator.label}"


def wait_graph(job: Job, now: float) -> networkx.DiGraph:
    graph = networkx.DiGraph()
    waits: dict[tuple[int, tuple[str, int, int, int]], Wait] = {}
    for rank in job.ranks.values():
        # A stopped rank would not move even if its operations ended.
        if not rank.resting or rank.silent(now) or rank.liveness is Liveness.STOPPED:
            continue
        for member in rank.members.values():
            for key, operation, seen in _holding(member):
                wait = waits.get((member.communicator.id, key))
                if wait is None:
                    wait = waits[member.communicator.id, key] = _wait(member, key, operation)
                    wait.may_be_early = _may_be_early(member, operation, seen)
                    graph.add_edges_from((wait, lacked) for lacked in wait.absent + wait.halted)
                # Only what is seen running can be stuck with everybody in it.
                if rank in wait.halted or not (seen or wait.absent or wait.unknown):
                    continue
                wait.holders.append(rank)
                wait.certain |= seen
                if operation.failed:
                    wait.failed_on.append(rank)
                graph.add_edge(rank, wait)
    graph.remove_nodes_from([wait for wait in waits.values() if not wait.holders])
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


def _holding(member: Member) -> Iterator[tuple[tuple[str, int, int, int], Operation, bool]]:
    """What may hold a member: each operation's key, the operation, and whether it was seen running."""
    me, members = member.local_rank, member.communicator.members
    for operation in member.pending:
        # An operation that has not started waits for its own rank's earlier ones, and for nobody else.
        if Trait.DEFERRED in operation.traits or not (operation.started or operation.failed):
            continue
        if not operation.collective:
            yield _transfer(me, operation.function, operation.peer, operation.sequence), operation, True
        elif not _only_unreported(member, operation):
            yield ("execution", operation.sequence, -1, -1), operation, True
    if member.rank.dead or Condition.CLOSED in member.condition:
        return
    if last := unseen_calls(member):
        call = min(min(other.calls for other in members.values()) + 1, last)
        yield ("call", call, -1, -1), member.last_calls.get(call, Operation("operation", call=call)), False
        if call < last:
            yield ("call", last, -1, -1), member.last_calls.get(last, Operation("operation", call=last)), False
    if Condition.UNTRUSTED in member.condition or (not member.timed and not member.pending):
        for peer, mine in member.peers.items():
            for function, count in (("send", mine.sends), ("recv", mine.receives)):
                if count and peer != me:
                    yield _transfer(me, function, peer, count), Operation(function, peer=peer, sequence=count), False


def _may_be_early(member: Member, operation: Operation, seen: bool) -> bool:
    if operation.collective:
        return operation.function in _ROOTED and not operation.failed
    # On the host a transfer is seen only once its rank waits for it.
    return (member.communicator.gpu_clock or not seen) and not operation.failed


def _only_unreported(member: Member, operation: Operation) -> bool:
    """Every other member has finished it. On the host that takes the GIL to report, which a stalled rank may hold."""
    others = (other for other in member.communicator.members.values() if other is not member)
    return (
        not operation.failed
        and not member.communicator.gpu_clock
        and len(member.communicator.members) == member.communicator.size
        and all(other.completed >= operation.sequence for other in others)
    )


def _transfer(me: int, function: str, peer: int, count: int) -> tuple[str, int, int, int]:
    return ("transfer", count, me, peer) if function == "send" else ("transfer", count, peer, me)


def _wait(member: Member, key: tuple[str, int, int, int], operation: Operation) -> Wait:
    communicator = member.communicator
    counted_by, number, _, _ = key
    if counted_by == "transfer":
        wait = Wait(communicator, key, "a recv from any rank")
        peer = communicator.members.get(operation.peer)
        if peer is not None:
            sender, receiver = (member, peer) if operation.function == "send" else (peer, member)
            wait.name = f"transfer {number} from rank {sender.rank.number} to rank {receiver.rank.number}"
            if not _has_reached_transfer(peer, member, operation):
                wait.absent.append(peer.rank)
            elif _was_halted(peer.rank) and any(other.peer == member.local_rank for other in peer.pending):
                wait.halted.append(peer.rank)
        elif operation.peer >= 0:
            wait.name, wait.unknown = f"{operation.function} {number}", 1
        return wait
    wait = Wait(communicator, key, f"{operation.function} {operation.call or number}")
    wait.unknown = communicator.size - len(communicator.members)
    others = communicator.members.values()
    wait.absent = [other.rank for other in others if (other.calls if counted_by == "call" else other.started) < number]
    if counted_by == "execution" and not wait.absent and not wait.unknown:
        wait.halted = [other.rank for other in others if other.completed < number and _was_halted(other.rank)]
    return wait


def _has_reached_transfer(peer: Member, member: Member, operation: Operation) -> bool:
    if Condition.PEERS_LOST in peer.condition or not operation.sequence:
        return True
    theirs = peer.peers.get(member.local_rank, Exchanges())
    if operation.function == "recv":
        return theirs.sends_started >= operation.sequence
    from_anyone = any(other.function == "recv" and other.peer < 0 for other in peer.pending)
    return from_anyone or theirs.receives_started >= operation.sequence


def _was_halted(rank: Rank) -> bool:
    return rank.liveness is Liveness.STOPPED or (rank.dead and not rank.failed)
