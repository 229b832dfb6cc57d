"""Ranks that made different calls at the same place in a communicator."""

from collections import defaultdict
from typing import NamedTuple

from ..state._job import Communicator, Condition, Job, Member, Rank
from ..state._operations import Operation, Trait
from ._finding import Finding, listed, located, numbers

_SIDES_SHOWN = 4


class _Call(NamedTuple):
    """What members must agree on, in the order in which a difference is reported."""

    function: str
    dtype: str
    bytes: int | None
    root: int


_CAUSES = ("op_mismatch", "dtype_mismatch", "size_mismatch", "root_mismatch")


def find_mismatches(job: Job, now: float, patience_s: float) -> list[Finding]:
    found = (_check(communicator, now, patience_s) for communicator in job.communicators.values())
    return [finding for finding in found if finding is not None]


def _check(communicator: Communicator, now: float, patience_s: float) -> Finding | None:
    members = list(communicator.members.values())
    held = [member for member in members if member.rank.resting and not member.rank.silent(now) and _held(member)]
    # One rank may capture a call that another makes at every step, and their counts then part.
    if not held or any(Condition.CAPTURED in member.condition for member in members):
        return None
    calls: dict[int, dict[_Call, list[Member]]] = defaultdict(lambda: defaultdict(list))
    for member in members:
        for call, operation in member.last_calls.items():
            calls[call][_agreed_part(operation)].append(member)
    number = min((number for number, sides in calls.items() if len(sides) > 1), default=None)
    if number is None:
        return None
    sides = dict(sorted(calls[number].items(), key=lambda side: -len(side[1])))
    majority = 2 * len(next(iter(sides.values()))) > communicator.size
    waited_s = max((member.rank.quiet_s for member in held if not member.rank.dead), default=0.0)
    everybody_heard = sum(map(len, sides.values())) == communicator.size
    if not (majority or everybody_heard or waited_s >= patience_s or all(member.rank.dead for member in members)):
        return None  # the ranks still to come may make a majority
    held_ranks = [member.rank for member in held]
    return _finding(communicator, number, sides, majority, held_ranks, now - waited_s, waited_s >= patience_s)


def _held(member: Member) -> bool:
    return member.calls > member.settled_call or any(operation.collective for operation in member.pending)


def _agreed_part(operation: Operation) -> _Call:
    uneven = Trait.UNEVEN in operation.traits
    return _Call(operation.function, operation.dtype, None if uneven else operation.bytes, operation.peer)


def _finding(
    communicator: Communicator,
    number: int,
    sides: dict[_Call, list[Member]],
    majority: bool,
    held: list[Rank],
    since: float,
    hung: bool,
) -> Finding:
    def spelled(call: _Call) -> str:
        size = "" if call.function == "barrier" or call.bytes is None else f"{call.bytes:,} bytes of "
        data = "" if call.function == "barrier" else f" ({size}{call.dtype})"
        root = communicator.members.get(call.root)
        return call.function + data + (f" with root {root.rank.number}" if root else "")

    ranks = {call: [member.rank for member in side] for call, side in sides.items()}
    usual, odd, *_ = ranks
    named = [rank for call, side in ranks.items() if call != usual or not majority for rank in side]
    field = min(place for call in ranks for place in range(len(call)) if call[place] != usual[place])
    place = f"call {number} of {communicator.label}"
    vote = f"{len(sides[usual])} of {communicator.size} members agree"
    return Finding(
        kind="inconsistent",
        cause=_CAUSES[field],
        severity="critical",
        remedy="fix_code",
        anchor=f"{communicator.id:x}:call:{number}",
        since=since,
        culprits=numbers(named) if majority else (),
        suspects=() if majority else numbers(named),
        waiting=numbers(set(held) - set(named)),
        communicator=communicator.label,
        hung=hung,
        summary=f"{located(ranks[odd])} called {spelled(odd)} where {listed(ranks[usual])} called {spelled(usual)}, "
        f"at {place}.",
        evidence=tuple(f"{listed(side).capitalize()}: {spelled(call)}." for call, side in ranks.items())[:_SIDES_SHOWN],
        path=(
            f"Is an operation stuck? Yes: on {listed(held)}.",
            f"Do the ranks disagree on a call? Yes: on the {_Call._fields[field]} of {place}.",
            f"Is there a majority? {'Yes' if majority else 'No'}: {vote}.",
        ),
        action=f"Look for code that runs differently on {listed(named if majority else ranks[odd])}: a branch on the "
        "rank or the data, a swallowed exception, a shard that ran out. Other hardware will not help.",
    )
