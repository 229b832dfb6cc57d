"""Applies the facts that do not fit in a table: a process's identity, communicators, exception and TCP flows."""

import math

from ccld_proto.runs import claimed_run
from ccld_proto.v1 import telemetry_pb2 as wire

from ..schema.text import plain
from ..state.hardware import Hardware
from ..state.job import Job
from ..state.ranks import Liveness, Losses, Rank
from . import answers, limits, vitals
from .arrivals import Arrival
from .attempts import Attempt, Attempts
from .limits import MAX_RANKS, BadBatch, NoRoom
from .progress import LIVENESS

_RANGES_KEPT = 64
_RUNS_KEPT = 1 << 14  # one for each node's `ccld run`
_SMALL_COMMUNICATOR = 64


def apply_update(attempts: Attempts, update: wire.RankUpdate, host: str, now: float, sent_at: float) -> None:
    found = _find_rank(attempts, update, host, now, sent_at)
    if found is None:
        return
    attempt, rank = found
    if update.withdrawn:
        rank.liveness = rank.liveness if rank.dead else Liveness.WITHDRAWN
        return
    # Two agents may read one ring for a while. Memberships are sent only once, so accept them even from one that lags.
    for number in update.forgotten:
        attempt.job.leave(rank, number)
    for membership in update.memberships:
        _apply_membership(attempts, attempt.job, rank, membership)
    if update.progress < rank.progress or (rank.dead and update.liveness != wire.LIVENESS_DEAD):
        return
    if update.liveness == wire.LIVENESS_DEAD:  # note it now, because the next update may start a new attempt
        died_at = rank.liveness_at if rank.dead else sent_at - update.liveness_ns / 1e9
        attempt.first_death_at = min(attempt.first_death_at or math.inf, died_at)
    rank.exception, lost = plain(update.exception), update.losses
    if update.HasField("losses"):
        rank.losses = Losses(lost.worker_pid, lost.worker_status, lost.oom_kill)
    elif not rank.dead:  # an agent that started after the death has seen no OOM kill
        rank.losses = None
    ranges = ((one.first, max(one.stride, 1), one.count) for one in update.joining_with[:_RANGES_KEPT])
    rank.joining_with = tuple(range(first, first + stride * count, stride) for first, stride, count in ranges)
    if update.flows:
        vitals.apply_connections(attempt.job, rank, update.flows, now)


def _find_rank(
    attempts: Attempts, update: wire.RankUpdate, host: str, now: float, sent_at: float
) -> tuple[Attempt, Rank] | None:
    """Return an update's attempt and rank, and apply its identity. Return None if it is unknown or has ended."""
    attempt, number = attempts.find(update.process) or (None, update.identity.rank)
    if attempt is not None and attempt.closed:
        return None
    rank = attempt.job.ranks.get(number) if attempt else None
    if not update.HasField("identity"):
        return (attempt, rank) if attempt and rank else None
    identity, liveness = update.identity, Liveness(LIVENESS[update.liveness % len(LIVENESS)])
    if not is_valid(identity):
        raise BadBatch(f"a rank needs a job, and a number below its world size, which is at most {MAX_RANKS}")
    arrival, liveness_at = (
        Arrival.of(identity, sent_at - identity.age_ns / 1e9, now),
        sent_at - update.liveness_ns / 1e9,
    )
    if attempt is None:
        limit = limits.MAX_TRACKED_RANKS
        if attempts.processes >= limit and sum(len(other.job.ranks) for other in attempts) >= limit:
            raise NoRoom(f"this analyzer tracks {limit} ranks already")
        dead_at = liveness_at if liveness is Liveness.DEAD else None
        attempt = attempts.place(update.process, arrival._replace(dead_at=dead_at, joined=bool(update.memberships)))
        if attempt is None:
            return None
    if rank is None:
        rank = attempt.job.add_rank(number, host or None)
        attempts.set_row(update.process, attempt, rank.row)
        rank.born_at, rank.received_at, rank.liveness, rank.liveness_at = arrival.born_at, now, liveness, liveness_at
    rank.hardware = attempts.hosts.get(host) or attempts.hosts.setdefault(host, Hardware(eventful=False))
    rank.pid = identity.pid or rank.pid
    if identity.tenant:  # an agent that finds the process dead does not know its owner
        rank.tenant, rank.host_root = plain(identity.tenant), identity.host_root
    if identity.HasField("gpu"):
        rank.gpu = answers.gpu(identity.gpu)
    attempts.learn(attempt, arrival)
    apply_launch(attempts, attempt, identity)
    return attempt, rank


def is_valid(identity: wire.Identity) -> bool:
    return bool(identity.job) and identity.rank < (identity.world_size or MAX_RANKS) <= MAX_RANKS


def apply_launch(attempts: Attempts, attempt: Attempt, identity: wire.Identity) -> None:
    """Apply what one process's identity says of its whole attempt."""
    attempt.name, attempt.user = attempt.name or plain(identity.name), attempt.user or plain(identity.user)
    attempt.job.world_size = identity.world_size or attempt.job.world_size
    attempt.job.local_world_size = identity.local_world_size
    attempt.job.one_host &= identity.one_host
    if 0 < identity.hang_after_s < math.inf:
        attempt.job.hang_after_s = identity.hang_after_s
    run = claimed_run(plain(identity.run))
    is_new = run and run not in attempt.runs and len(attempt.runs) < _RUNS_KEPT
    # A run belongs to the first user who names it. Otherwise another user's job could get the run stopped.
    if is_new and not any(run in other.runs and not _is_same_owner(other, attempt) for other in attempts):
        attempt.runs.add(run)


def _is_same_owner(one: Attempt, other: Attempt) -> bool:
    return one.user == other.user and (one.tenant == other.tenant or not (one.tenant and other.tenant))


def _apply_membership(attempts: Attempts, job: Job, rank: Rank, reported: wire.Membership) -> None:
    number, size, known = reported.number, reported.size, job.communicators.get(reported.id)
    if not reported.local_rank < size <= MAX_RANKS or (known is not None and known.size != size):
        return
    if number not in rank.members:
        if len(rank.members) >= limits.MAX_COMMUNICATORS:
            job.leave(rank, min(rank.members))  # assume that it left the ring while no stream was open
            known = job.communicators.get(reported.id)
        if known is None and not (job.has_room_for(size) or _may_grow(attempts, job, size)):
            job.rank_table.overflowed[rank.row] = True
            return
        known = known or job.add_communicator(reported.id, size, gpu_clock=reported.gpu_clock)
        job.join(rank, number, known, reported.local_rank)
    if known is not None and (name := reported.name) and name != known.name:
        known.name = plain(name)


def _may_grow(attempts: Attempts, job: Job, size: int) -> bool:
    """Return whether the limits leave room for a new communicator of this size."""
    allowed = max(limits.MEMBERS_IN_JOB, 2 * (job.world_size or 0)) + limits.MEMBERS_FOR_RANK * len(job.ranks)
    if len(job.member_table) + size > allowed or len(job.communicator_table) >= limits.MAX_COMMUNICATORS_IN_JOB:
        return False
    others = (len(attempt.job.member_table) for attempt in attempts)
    return size <= _SMALL_COMMUNICATOR or sum(others) + size <= limits.MAX_MEMBERS
