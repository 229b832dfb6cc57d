"""Calls and their hashes, into each communicator's agreement."""

from collections.abc import Sequence

from ccld_proto.v1 import telemetry_pb2 as wire

from ..state._job import Condition, Member
from ..state._operations import Operation, Trait, dtype_name, function_name

_CALLS_KEPT = 48


def operation(told: wire.Operation) -> Operation:
    function, dtype = function_name(told.function), dtype_name(told.dtype)
    return Operation(function, dtype, told.bytes, told.peer, told.call, told.sequence, told.started, Trait(told.flags))


def apply_mark(member: Member, call: int, call_hash: int, now: float) -> None:
    if Condition.CAPTURED in member.condition:
        return
    communicator = member.communicator
    if found := communicator.agreement.mark(call, member.local_rank, call_hash, communicator.size, now):
        for side in found.sides:
            if speaker := communicator.members.get(side[0]):
                found.learn(side[0], speaker.last_calls.values(), answer=False)


def apply_calls(member: Member, told: Sequence[wire.Operation], now: float) -> None:
    member.last_calls.update((call.call, operation(call)) for call in told)
    if len(member.last_calls) > _CALLS_KEPT:
        fresh = {call.call for call in told}
        for number in sorted(member.last_calls, key=lambda number: (number in fresh, number))[:-_CALLS_KEPT]:
            del member.last_calls[number]
    for divergence in member.communicator.agreement.divergences:
        divergence.learn(member.local_rank, member.last_calls.values(), answer=False)
    for call in told:
        if call.hash:  # which an older agent does not send
            apply_mark(member, call.call, call.hash, now)


def apply_answer(member: Member, told: wire.Calls, now: float) -> None:
    for divergence in member.communicator.agreement.divergences:
        if (divergence.after, divergence.last) == (told.after, told.last):
            divergence.learn(member.local_rank, map(operation, told.operations), answer=True)
    if told.last - told.after <= _CALLS_KEPT:
        member.answered_call = told.last
        apply_calls(member, told.operations[:_CALLS_KEPT], now)
