"""Agents' answers to requests, and their hosts' health, into job state."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache, partial

from ccld_proto.v1 import telemetry_pb2 as wire

from ..schema.text import plain
from ..state.answers import Examination, GpuUse, Route, Steps, StuckConnection, Survey
from ..state.hardware import Gpu, GpuEvent, GpuEventKind, GpuHealth, Hardware, Port
from ..state.job import Job
from ..state.ranks import Liveness, Member, Rank, Ranks
from . import call_history
from .attempts import Attempt, Attempts

_LONGEST_LINE, _MOST_LINES = 400, 160
_MOST_DEVICES = 128
_MOST_LATECOMERS = 1024
_SURVEYS_UNPACKED = 256
_GPU_USES = {wire.GPU_USE_IDLE: GpuUse.IDLE, wire.GPU_USE_BUSY: GpuUse.BUSY, wire.GPU_USE_MIXED: GpuUse.MIXED}
_EVENT_KINDS = {
    wire.GPU_EVENT_KIND_XID: GpuEventKind.XID,
    wire.GPU_EVENT_KIND_ECC: GpuEventKind.ECC,
    wire.GPU_EVENT_KIND_LOST: GpuEventKind.LOST,
    wire.GPU_EVENT_KIND_NVLINK_DOWN: GpuEventKind.NVLINK_DOWN,
    wire.GPU_EVENT_KIND_RECOVERY_ACTION: GpuEventKind.RECOVERY_ACTION,
    wire.GPU_EVENT_KIND_RESET_REQUIRED: GpuEventKind.RESET_REQUIRED,
}


def has_answers(batch: wire.Batch) -> bool:
    return bool(batch.surveys or batch.examinations or batch.calls or batch.latecomers or batch.HasField("hardware"))


def apply_answers(attempts: Attempts, batches: Sequence[tuple[wire.Batch, str, float]]) -> None:
    """Each batch comes with its host, and with when it was heard."""

    def find(process: int) -> Rank | None:
        attempt, number = attempts.find(process) or (None, 0)
        return attempt.job.ranks.get(number) if attempt else None

    answered: dict[Job, list[tuple[Member, wire.Calls]]] = defaultdict(list)
    for batch, host, now in batches:
        for examination in batch.examinations:
            if (rank := find(examination.process)) and rank.resting:
                apply_examination(rank, examination, now)
        for survey in batch.surveys:
            if (rank := find(survey.process)) and rank.resting:
                apply_survey(rank, survey, now)
        for calls in batch.calls:
            found, rank = attempts.find(calls.process), find(calls.process)
            if found and rank and calls.communicator in rank.members:
                answered[found[0].job].append((rank.members[calls.communicator], calls))
        if batch.latecomers:
            meeting = {attempt.meeting: attempt for attempt in attempts if attempt.meeting and not attempt.over}
            for latecomer in batch.latecomers:
                if latecomer.meeting in meeting:
                    apply_latecomer(meeting[latecomer.meeting], latecomer, host, now)
        if batch.HasField("hardware") and (hardware := attempts.hosts.get(host)):
            apply_hardware(hardware, batch.hardware, now)
    for job, answers in answered.items():
        call_history.apply_answers(job, answers)


def apply_examination(rank: Rank, told: wire.Examination, now: float) -> None:
    known = rank.examination = rank.examination or Examination(now, 0)
    # An agent that starts again has forgotten the last sign of work, and we have not.
    known.workless_s += now - known.received_at
    known.received_at, known.watched_s, known.in_kernel = now, told.watched_ns / 1e9, told.in_kernel
    known.obstacle = plain(told.obstacle, _LONGEST_LINE)
    if told.work:
        known.work, known.workless_s = plain(told.work), told.work_age_ns / 1e9
    if told.stack:
        known.stack = tuple(plain(line, _LONGEST_LINE) for line in told.stack[:_MOST_LINES])


def apply_survey(rank: Rank, told: wire.Survey, now: float) -> None:
    known = rank.survey = rank.survey or Survey(now)
    known.received_at, known.watched_s, known.still_s = now, told.watched_ns / 1e9, told.still_ns / 1e9
    known.gpu_use, known.gpu_readable = _GPU_USES.get(told.gpu_use, GpuUse.UNKNOWN), told.gpu_readable
    known.gpu_use_s = 0.0 if known.gpu_use is GpuUse.UNKNOWN else told.gpu_use_ns / 1e9
    if told.links:
        # As bytes, since a part of a batch would keep all of it alive.
        known.routes = partial(_routes, told.SerializeToString())
    if told.HasField("sockets"):
        known.endpoints = partial(_endpoints, told.sockets.SerializeToString())
        known.stuck = tuple(
            StuckConnection(
                plain(one.address),
                plain(one.peer_address),
                one.peer_port,
                one.queued_bytes,
                one.retries,
                plain(one.interface),
            )
            for one in told.sockets.stuck[:_MOST_DEVICES]
        )


@lru_cache(_SURVEYS_UNPACKED)
def _routes(survey: bytes) -> dict[Route, Steps]:
    return {
        Route(link.communicator, link.peer, link.channel, link.sending): Steps(
            link.posted, link.moved, link.done, link.peer_wait
        )
        for link in wire.Survey.FromString(survey).links
    }


def _endpoints(sockets: bytes) -> dict[str, frozenset[int]]:
    return {plain(local.address): frozenset(local.ports) for local in wire.Sockets.FromString(sockets).local}


def apply_latecomer(attempt: Attempt, told: wire.Latecomer, host: str, now: float) -> None:
    job = attempt.job
    if told.rank in attempt.processes or told.rank >= (job.world_size or 0):
        return
    rank = job.latecomers.get(told.rank)
    if rank is None or (rank.host, rank.pid) != (host, told.pid):
        if rank is None and len(job.latecomers) >= _MOST_LATECOMERS:
            return
        rank = job.latecomers[told.rank] = Ranks().add(told.rank, host, told.pid)
        rank.quiet_s, rank.resting, rank.answers_requests = math.inf, True, True
    rank.received_at, rank.liveness = now, Liveness.STOPPED if told.stopped else Liveness.ALIVE
    apply_examination(rank, told.examination, now)


def gpu(told: wire.Gpu) -> Gpu:
    return Gpu(plain(told.uuid), told.index, plain(told.pci))


def apply_hardware(hardware: Hardware, told: wire.Hardware, now: float) -> None:
    hardware.gpus = [_gpu_health(health, now) for health in told.gpus[:_MOST_DEVICES]]
    hardware.eventful = any(health.events for health in hardware.gpus)
    hardware.ports = [_port(port, now) for port in told.ports[:_MOST_DEVICES]]
    hardware.errors = {plain(one.name): plain(one.error) for one in told.collectors[:_MOST_DEVICES] if one.error}


def _gpu_health(told: wire.GpuHealth, now: float) -> GpuHealth:
    events = tuple(
        GpuEvent(_EVENT_KINDS[event.kind], event.value, now - event.age_ns / 1e9, event.undated)
        for event in told.events[-_MOST_DEVICES:]
        if event.kind in _EVENT_KINDS
    )
    readings = told.sm_mhz, told.max_sm_mhz, told.pcie_width, told.max_pcie_width, told.throttle_reasons
    return GpuHealth(gpu(told.gpu), events, *readings, bool(told.unresponsive_ns))


def _port(told: wire.Port, now: float) -> Port:
    return Port(
        plain(told.name),
        plain(told.state),
        now - told.down_ns / 1e9 if told.HasField("down_ns") else -math.inf,
        tuple(sorted((plain(name), count) for name, count in told.errors.items()))[:_MOST_DEVICES],
        now - told.errors_age_ns / 1e9 if told.errors else -math.inf,
    )
