"""Applies a batch to the state of the jobs that it speaks of. A batch may be repeated, or overtaken by a later one."""

import math
from collections.abc import Iterator
from typing import Any

from ccld_proto.v1 import telemetry_pb2 as wire

from ..state._history import Timing, add_timing
from ..state._job import Communicator, Condition, Ending, Exchanges, Gpu, Job, Liveness, Member, Rank
from ..state._operations import Operation, Trait, dtype_name, function_name
from ._attempts import Attempt, Attempts

LONGEST_NAME = 200
MOST_RANKS = 1 << 20
MOST_COMMUNICATORS = 1024  # of one rank
_CALLS_KEPT = 32
_READINGS_KEPT = 64
_LIVENESS = {wire.LIVENESS_STOPPED: Liveness.STOPPED, wire.LIVENESS_DEAD: Liveness.DEAD}
_ENDINGS = {
    wire.ENDING_EXIT: Ending.EXIT,
    wire.ENDING_EXCEPTION: Ending.EXCEPTION,
    wire.ENDING_SIGNAL: Ending.SIGNAL,
    wire.ENDING_EXIT_WITH_HANDLER: Ending.EXIT_WITH_HANDLER,
}


class BadBatch(Exception):
    pass


def apply_batch(attempts: Attempts, batch: wire.Batch, now: float) -> None:
    host = _plain(batch.host)
    ranks = [_apply_rank(attempts, update, host, now) for update in batch.ranks]
    for member, (flags, calls, settled, submitted, started, completed, timed, untimed) in _rows(ranks, batch.positions):
        member.condition = Condition(flags)
        member.calls, member.settled_call = calls, settled
        member.submitted, member.started, member.completed = submitted, started, completed
        # A lead of one call is a launch under way. Only calls that are never launched keep adding to it.
        unseen = untimed + max(calls - submitted - 1, 0)
        if unseen > member.unseen:
            member.unseen, member.unseen_at = unseen, now
        member.timed = timed
    for member, (sequence, clock_ns, busy_ns, idle_ns, size, step) in _rows(ranks, batch.timings):
        add_timing(member.timings, Timing(sequence, clock_ns, busy_ns, idle_ns, size, step, now))
    for member, (call, call_hash) in _rows(ranks, batch.marks):
        member.marks.append((call, call_hash))


def _rows(ranks: list[Rank | None], table: Any) -> Iterator[tuple[Member, list[int]]]:
    columns = [getattr(table, column.name) for column in table.DESCRIPTOR.fields]
    if len({len(column) for column in columns}) > 1 or any(index >= len(ranks) for index in table.rank):
        raise BadBatch(f"the columns of {table.DESCRIPTOR.name} do not line up")
    for index, number, *values in zip(*columns, strict=True):
        rank = ranks[index]
        if rank is not None and number in rank.members:
            yield rank.members[number], values


def _apply_rank(attempts: Attempts, update: wire.RankUpdate, host: str, now: float) -> Rank | None:
    """Returns the rank, or None if the rest of the batch is not to be believed about it."""
    found = _find_rank(attempts, update, host, now)
    if found is None:
        return None
    attempt, rank = found
    if update.withdrawn:
        rank.liveness = rank.liveness if rank.dead else Liveness.WITHDRAWN
        return None
    # Two agents may read one ring for a while. Only what changed is sent, so even the one behind is heard out here.
    _apply_memberships(attempt.job, rank, update)
    if update.progress < rank.progress or (rank.dead and update.liveness != wire.LIVENESS_DEAD):
        return None
    attempt.heard_at = now
    _apply_progress(rank, update, now)
    if rank.dead:
        attempt.first_death_at = min(attempt.first_death_at or math.inf, rank.liveness_at)
    for peer in update.peers:
        if member := rank.members.get(peer.communicator):
            member.peers[peer.peer] = Exchanges(peer.sends, peer.receives, peer.sends_started, peer.receives_started)
            member.exchanged_at = now
    if update.HasField("standstill"):
        _apply_standstill(rank, update.standstill)
    return rank


def _find_rank(attempts: Attempts, update: wire.RankUpdate, host: str, now: float) -> tuple[Attempt, Rank] | None:
    attempt, number = attempts.find(update.process) or (None, update.identity.rank)
    if attempt is not None and attempt.closed:
        return None
    rank = attempt.job.ranks.get(number) if attempt else None
    if not update.HasField("identity"):
        return (attempt, rank) if attempt and rank else None
    identity = update.identity
    if not identity.job or not identity.rank < (identity.world_size or MOST_RANKS) <= MOST_RANKS:
        raise BadBatch(f"a rank needs a job, and a number below its world size, which is at most {MOST_RANKS}")
    if rank is None:
        rank = Rank(number, host or None, born_at=now - identity.age_ns / 1e9, heard_at=now)
        rank.liveness, rank.liveness_at = _LIVENESS.get(update.liveness, Liveness.ALIVE), now - update.liveness_ns / 1e9
    attempt = attempt or attempts.place(update.process, _plain(identity.job), _plain(identity.launch), rank)
    attempt.job.ranks[number] = rank
    rank.pid = identity.pid or rank.pid
    if identity.HasField("gpu"):
        rank.gpu = Gpu(_plain(identity.gpu.uuid), identity.gpu.index, _plain(identity.gpu.pci))
    attempt.name, attempt.user = attempt.name or _plain(identity.name), attempt.user or _plain(identity.user)
    attempt.job.world_size = identity.world_size or attempt.job.world_size
    attempt.local_world_size = identity.local_world_size
    if 0 < identity.hang_after_s < math.inf:
        attempt.job.hang_after_s = identity.hang_after_s
    if identity.run:
        attempt.runs.add(_plain(identity.run))
    return attempt, rank


def _apply_progress(rank: Rank, update: wire.RankUpdate, now: float) -> None:
    liveness, quiet_s = _LIVENESS.get(update.liveness, Liveness.ALIVE), update.quiet_ns / 1e9
    if update.progress != rank.progress:
        if rank.progress >= 0:
            rank.pauses_s.append(rank.quiet_s + 1)
        if rank.resting:
            for member in rank.members.values():
                member.pending = []
        rank.resting = False
    elif rank.liveness is not Liveness.STOPPED:
        quiet_s = max(quiet_s, rank.quiet_s)  # a restarted agent counts from nothing again
    if liveness is not rank.liveness:
        rank.liveness, rank.liveness_at = liveness, now - update.liveness_ns / 1e9
    if update.steps != rank.steps:
        rank.steps, rank.stepped_at = update.steps, now
    rank.progress, rank.quiet_s, rank.heard_at = update.progress, quiet_s, now
    rank.operations, rank.joins = update.operations, update.joins
    rank.collections, rank.collection_s = update.collections, update.collection_ns / 1e9
    rank.joining, rank.calling, rank.incomplete = update.joining, update.calling, update.incomplete
    rank.ending, rank.exception = _ENDINGS.get(update.ending, Ending.ABRUPT), _plain(update.exception)
    reading = update.reading
    if reading.first in rank.readings or len(rank.readings) < _READINGS_KEPT:
        end, dropped = rank.readings.get(reading.first, (0, 0))
        rank.readings[reading.first] = max(end, reading.end), max(dropped, reading.dropped)


def _apply_memberships(job: Job, rank: Rank, update: wire.RankUpdate) -> None:
    for number in update.forgotten:
        job.leave(rank, number)
    for told in update.memberships:
        known = job.communicators.get(told.id)
        if told.local_rank >= told.size or (known is not None and known.size != told.size):
            continue
        if told.number not in rank.members and len(rank.members) >= MOST_COMMUNICATORS:
            job.leave(rank, min(rank.members))  # it left the ring while no stream was there to say so
        job.join(
            rank, told.number, Communicator(told.id, told.size, _plain(told.name), told.gpu_clock), told.local_rank
        )


def _apply_standstill(rank: Rank, standstill: wire.Standstill) -> None:
    rank.resting, rank.unconfirmed = True, standstill.unconfirmed
    for member in rank.members.values():
        member.pending = []
    for told in standstill.pending:
        if holder := rank.members.get(told.communicator):
            holder.pending.append(_operation(told))
    for told in standstill.calls:
        if caller := rank.members.get(told.communicator):
            caller.last_calls[told.call] = _operation(told)
            if len(caller.last_calls) > _CALLS_KEPT:
                del caller.last_calls[min(caller.last_calls)]


def _operation(told: wire.Operation) -> Operation:
    function, dtype = function_name(told.function), dtype_name(told.dtype)
    return Operation(function, dtype, told.bytes, told.peer, told.call, told.sequence, told.started, Trait(told.flags))


def _plain(text: str) -> str:
    """Users' text is kept as it is, but for its length and for characters that would act on a terminal or a log."""
    return "".join(letter if letter.isprintable() else "\N{REPLACEMENT CHARACTER}" for letter in text[:LONGEST_NAME])
