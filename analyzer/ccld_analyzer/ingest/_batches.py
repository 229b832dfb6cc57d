"""Applies a batch to the state of the jobs that it speaks of. A batch may be repeated, or overtaken by a later one."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from ccld_proto.v1 import telemetry_pb2 as wire

from ..state._hardware import Hardware
from ..state._history import Timing
from ..state._job import STEPPING_S, Communicator, Condition, Ending, Exchanges, Job, Liveness, Member, Pause, Rank
from ..state._operations import function_name
from . import _answers, _calls, _vitals
from ._attempts import Attempt, Attempts
from ._text import plain

MOST_RANKS = 1 << 20
MOST_COMMUNICATORS = 1024  # of one rank
_RANGES_KEPT = 64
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
    host = plain(batch.host)
    ranks = [_apply_rank(attempts, update, host, now) for update in batch.ranks]
    for rank in ranks:
        if rank is not None:
            rank.answers_requests = batch.answers_requests
    for member, (flags, calls, settled, submitted, started, completed, timed, untimed) in _rows(ranks, batch.positions):
        if flags != member.condition:
            member.condition = Condition(flags)
            member.communicator.conditions_seen |= member.condition
        member.calls, member.settled_call = calls, settled
        member.submitted, member.started, member.completed = submitted, started, completed
        # A lead of one call is a launch under way. Only calls that are never launched keep adding to it.
        unseen = untimed + max(calls - submitted - 1, 0)
        if unseen > member.unseen:
            member.unseen, member.unseen_at = unseen, now
        member.timed = timed
    for member, (sequence, *totals, function, size, duration_ns) in _rows(ranks, batch.timings, added=3):
        timing, operation = Timing._make((*totals, duration_ns)), (function_name(function), size)
        stepping = now - member.rank.stepped_at < STEPPING_S
        member.communicator.history.add(member.local_rank, sequence, timing, operation, now, stepping)
    for member, (call, call_hash) in _rows(ranks, batch.marks):
        _calls.apply_mark(member, call, call_hash, now)
    # After the marks, which are of earlier calls.
    for rank, update in zip(ranks, batch.ranks, strict=True):
        if rank is not None and update.HasField("standstill"):
            _apply_standstill(rank, update.standstill, now)
    _apply_answers(attempts, batch, host, now)


def _rows(ranks: list[Rank | None], table: Any, added: int = 0) -> Iterator[tuple[Member, list[int]]]:
    """An older agent leaves the last `added` columns empty."""
    columns = [getattr(table, column.name) for column in table.DESCRIPTOR.fields]
    if added and not any(columns[-added:]):
        columns[-added:] = [[0] * len(table.rank)] * added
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
    _vitals.apply_vitals(rank.vitals, update, now)
    if rank.dead:
        attempt.first_death_at = min(attempt.first_death_at or math.inf, rank.liveness_at)
    for peer in update.peers:
        if member := rank.members.get(peer.communicator):
            member.peers[peer.peer] = Exchanges(peer.sends, peer.receives, peer.sends_started, peer.receives_started)
            member.exchanged_at = now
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
    attempt = attempt or attempts.place(update.process, plain(identity.job), plain(identity.launch), rank)
    attempt.job.ranks[number] = rank
    attempt.job.latecomers.pop(number, None)
    rank.hardware = attempts.hosts.setdefault(host, Hardware())
    rank.pid = identity.pid or rank.pid
    if identity.HasField("gpu"):
        rank.gpu = _answers.gpu(identity.gpu)
    attempt.name, attempt.user = attempt.name or plain(identity.name), attempt.user or plain(identity.user)
    attempt.job.world_size = identity.world_size or attempt.job.world_size
    attempt.job.local_world_size, attempt.job.one_host = identity.local_world_size, identity.one_host
    attempt.meeting = identity.meeting or attempt.meeting
    if 0 < identity.hang_after_s < math.inf:
        attempt.job.hang_after_s = identity.hang_after_s
    if identity.run:
        attempt.runs.add(plain(identity.run))
    return attempt, rank


def _apply_progress(rank: Rank, update: wire.RankUpdate, now: float) -> None:
    liveness, quiet_s = _LIVENESS.get(update.liveness, Liveness.ALIVE), update.quiet_ns / 1e9
    if update.progress != rank.progress:
        if rank.progress >= 0 and not rank.joining:
            rank.pauses.append(Pause(rank.quiet_s + 1, rank.steps))
        if rank.resting:
            for member in rank.members.values():
                member.pending = []
        rank.resting, rank.survey = False, None
        if liveness is not Liveness.DEAD:
            rank.examination = None
    elif rank.liveness is not Liveness.STOPPED:
        quiet_s = max(quiet_s, rank.quiet_s)  # a restarted agent counts from nothing again
    if liveness is not rank.liveness:
        rank.liveness, rank.liveness_at = liveness, now - update.liveness_ns / 1e9
    if update.steps != rank.steps:
        rank.steps, rank.stepped_at = update.steps, now
    rank.progress, rank.quiet_s, rank.heard_at = update.progress, quiet_s, now
    rank.operations, rank.joins = update.operations, update.joins
    rank.joining, rank.calling, rank.incomplete = update.joining, update.calling, update.incomplete
    _apply_ending(rank, update, now)
    ranges = ((one.first, max(one.stride, 1), one.count) for one in update.joining_with[:_RANGES_KEPT])
    rank.joining_with = tuple(range(first, first + stride * count, stride) for first, stride, count in ranges)
    reading = update.reading
    if reading.first in rank.readings or len(rank.readings) < _READINGS_KEPT:
        end, dropped = rank.readings.get(reading.first, (0, 0))
        rank.readings[reading.first] = max(end, reading.end), max(dropped, reading.dropped)


def _apply_ending(rank: Rank, update: wire.RankUpdate, now: float) -> None:
    rank.ending, rank.exception = _ENDINGS.get(update.ending, Ending.ABRUPT), plain(update.exception)
    rank.finished, rank.let_down = update.finished, update.let_down
    if rank.dead and (update.signal or update.HasField("exit_code")):
        rank.signal, rank.exit_code = update.signal, None if update.signal else update.exit_code
        rank.liveness_at = now - update.liveness_ns / 1e9  # an agent that did not see it die may have spoken first
    if rank.dead and rank.exception and rank.ending is not Ending.SIGNAL and rank.exit_code != 0:
        rank.ending = Ending.EXCEPTION  # it was caught only to be turned into a status, or never got to the top
    elif rank.ending is Ending.ABRUPT and rank.exit_code == 0:
        rank.ending = Ending.EXIT


def _apply_memberships(job: Job, rank: Rank, update: wire.RankUpdate) -> None:
    for number in update.forgotten:
        job.leave(rank, number)
    for told in update.memberships:
        known = job.communicators.get(told.id)
        if told.local_rank >= told.size or (known is not None and known.size != told.size):
            continue
        if told.number not in rank.members and len(rank.members) >= MOST_COMMUNICATORS:
            job.leave(rank, min(rank.members))  # it left the ring while no stream was there to say so
        job.join(rank, told.number, Communicator(told.id, told.size, plain(told.name), told.gpu_clock), told.local_rank)


def _apply_standstill(rank: Rank, standstill: wire.Standstill, now: float) -> None:
    rank.resting, rank.unconfirmed = True, standstill.unconfirmed
    for member in rank.members.values():
        member.pending = []
    for told in standstill.pending:
        if holder := rank.members.get(told.communicator):
            holder.pending.append(_calls.operation(told))
    for number, calls in itertools.groupby(standstill.calls, lambda told: told.communicator):
        if caller := rank.members.get(number):
            _calls.apply_calls(caller, list(calls), now)


def _apply_answers(attempts: Attempts, batch: wire.Batch, host: str, now: float) -> None:
    def find(process: int) -> Rank | None:
        attempt, number = attempts.find(process) or (None, 0)
        return attempt.job.ranks.get(number) if attempt else None

    for examination in batch.examinations:
        if (rank := find(examination.process)) and rank.resting:
            _answers.apply_examination(rank, examination, now)
    for survey in batch.surveys:
        if (rank := find(survey.process)) and rank.resting:
            _answers.apply_survey(rank, survey, now)
    for calls in batch.calls:
        if (rank := find(calls.process)) and calls.communicator in rank.members:
            _calls.apply_answer(rank.members[calls.communicator], calls, now)
    if batch.latecomers:
        meeting = {attempt.meeting: attempt for attempt in attempts if attempt.meeting and not attempt.over}
        for latecomer in batch.latecomers:
            if latecomer.meeting in meeting:
                _answers.apply_latecomer(meeting[latecomer.meeting], latecomer, host, now)
    if batch.HasField("hardware") and (hardware := attempts.hosts.get(host)):
        _answers.apply_hardware(hardware, batch.hardware, now)
