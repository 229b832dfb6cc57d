"""What must be said of each fault, from the truth of a cluster in which nothing can move any more.

A fault is required if it took effect and can be seen:

- a halt, if a rank without a stall or halt of its own waits for it (but an exception may follow from wrong numbers,
  so not if the rank that raised has been in a mismatched operation);
- a stall, if besides that the rank has nothing running, or it looks just like a victim (where it is the only
  fault, it must still be a culprit or a suspect);
- a mismatch, if the rank and a majority (in a pair, the other rank) show that call, or all members a later one (if
  some member has not come that far, the wrong call cannot have run);
- a deadlock, if all ranks that share the two communicators are in it, and no other fault may be what holds them:
  asynchronous calls in the other order are harmless.

Any other fault that took effect may be named, but only as what it is. One that did not must not be named.
"""

from dataclasses import dataclass

from .agents import calls_shown
from .faults import HALTS, MISMATCHES, STALLS

_HALT_VERDICTS = {
    "frozen": "not_entered/frozen",
    "killed": "not_entered/exited",
    "raised": "not_entered/exited",
    "lost_gpu": "hardware_fault/gpu",
}


@dataclass(frozen=True)
class Expectation:
    rank: int
    verdicts: tuple[str, ...] = ()  # each a class and a cause; any of them will do
    must_be: str | None = None  # "culprit"; one of exactly these "suspects"; "named" as either; or nothing
    suspects: frozenset[int] = frozenset()  # the ranks that it may bring under suspicion


def expectations(cluster):
    rules = {"deadlock": _deadlock} | dict.fromkeys(STALLS, _stall) | dict.fromkeys(HALTS, _halt)
    return [rules.get(fault.kind, _mismatch)(cluster, cluster.ranks[fault.rank]) for fault in cluster.faults]


def _halt(cluster, rank):
    if not rank.struck:
        return Expectation(rank.number)
    required = _awaited(cluster, rank) and not (rank.fault.kind == "raised" and _met_a_mismatch(cluster, rank))
    return Expectation(rank.number, (_HALT_VERDICTS[rank.fault.kind],), "culprit" if required else None)


def _met_a_mismatch(cluster, rank):
    kernels = [cluster.ranks[f.rank].kernels.get(f.place) for f in cluster.faults if f.kind in MISMATCHES]
    operations = [operation for kernel in kernels if kernel for operation in kernel.operations]
    return any(operation.started and rank.number in operation.meeting.arrived for operation in operations)


def _stall(cluster, rank):
    if not rank.struck:
        return Expectation(rank.number)
    # A kernel that never returns shows only in the operations queued behind it.
    queued = rank.fault.kind == "device_stalled" and any(not operation.started for operation in rank.unfinished)
    verdicts = ("not_entered/device_stalled" if queued else "not_entered/stalled",)
    if not rank.running:
        return Expectation(rank.number, verdicts, "culprit" if _awaited(cluster, rank) else None)
    # With no other fault to wait for, its open operations lead back to itself. That looks like a deadlock.
    alone = len(cluster.faults) == 1
    return Expectation(rank.number, verdicts, "named" if alone else None, _cycle_through(cluster, rank.number))


def _mismatch(cluster, rank):
    if rank.fault.place not in rank.kernels:
        return Expectation(rank.number)
    (operation,) = rank.kernels[rank.fault.place].operations
    communicator = operation.member.communicator
    shown = [
        set(calls_shown(member))
        for number in communicator.ranks
        for member in cluster.ranks[number].members.values()
        if member.communicator is communicator and number != rank.number
    ]
    quorum = min(len(communicator.ranks) // 2 + 1, len(shown))
    later = [call for call in calls_shown(operation.member) if call >= operation.sequence]
    needed = {call: quorum if call == operation.sequence else len(shown) for call in later}
    compared = [call for call in later if sum(call in calls for calls in shown) >= needed[call]]
    # Later calls differ in their hashes, which do not tell what the difference was.
    causes = [rank.fault.kind] if operation.sequence in compared else MISMATCHES
    verdicts = tuple(f"inconsistent/{cause}" for cause in causes)
    return _outvoted(rank, verdicts, communicator.ranks, required=bool(compared))


def _deadlock(cluster, rank):
    if rank.fault.place not in rank.kernels:
        return Expectation(rank.number)
    first, second = (cluster.job.communicator(rank.number, place) for place in rank.fault.places)
    shared = set(first.ranks) & set(second.ranks)
    (early,) = rank.kernels[rank.fault.place].operations
    others = [cluster.ranks[number] for number in shared - {rank.number}]
    required = early in rank.running and all(
        not other.struck
        and any(op.member.communicator is first and rank.number in op.meeting.awaited for op in other.running)
        for other in others
    )
    also_elsewhere = len(cluster.faults) > 1 and any(len(cluster.ranks[number].running) > 1 for number in shared)
    return _outvoted(rank, ("inconsistent/deadlock",), shared, required=required and not also_elsewhere)


def _outvoted(rank, verdicts, voters, *, required):
    if required and len(voters) > 2:
        return Expectation(rank.number, verdicts, "culprit")
    return Expectation(rank.number, verdicts, "suspects" if required else None, frozenset(voters))


def _waits_for(rank):
    return set().union(*(operation.meeting.awaited for operation in rank.running))


def _awaited(cluster, rank):
    return any(rank.number in _waits_for(other) for other in cluster.ranks if not other.struck)


def _cycle_through(cluster, number):
    waits = {rank.number: _waits_for(rank) for rank in cluster.ranks if not rank.halted}
    ahead, behind = {number}, {number}
    while more := set().union(*(waits.get(rank, ()) for rank in ahead)) - ahead:
        ahead |= more
    while more := {rank for rank, awaited in waits.items() if awaited & behind} - behind:
        behind |= more
    return frozenset(ahead & behind)


def complaints(expected, diagnoses):
    """How the open diagnoses fall short."""
    culprits, suspects = _named(diagnoses, "culprits"), _named(diagnoses, "suspects")
    by_rank = {expectation.rank: expectation for expectation in expected}
    for rank, verdict in sorted(culprits):
        if rank not in by_rank or verdict not in by_rank[rank].verdicts or by_rank[rank].must_be == "suspects":
            yield f"rank {rank} is wrongly a culprit of {verdict}"
    if innocent := {rank for rank, _ in suspects}.difference(by_rank, *(each.suspects for each in expected)):
        yield f"ranks {sorted(innocent)} are wrongly suspects"
    for each in expected:
        met = {
            "culprit": any((each.rank, verdict) in culprits for verdict in each.verdicts),
            "suspects": any({(rank, verdict) for rank in each.suspects} <= suspects for verdict in each.verdicts),
            "named": any(rank == each.rank for rank, _ in culprits | suspects),
        }
        if each.must_be and not met[each.must_be]:
            yield f"the fault of rank {each.rank} is missed"


def _named(diagnoses, side):
    still_open = [diagnosis for diagnosis in diagnoses if diagnosis.state == "open"]
    return {(named.rank, f"{each.kind}/{each.cause}") for each in still_open for named in getattr(each, side)}
