"""Agents' answers to requests, and their hosts' health, into job state."""

import math

from ccld_proto.v1 import telemetry_pb2 as wire

from ..state._answers import Examination, Route, Steps, StuckConnection, Survey
from ..state._hardware import Gpu, GpuEvent, GpuEventKind, GpuHealth, Hardware, Port
from ..state._job import Liveness, Rank
from ._attempts import Attempt
from ._text import plain

_LONGEST_LINE, _MOST_LINES = 400, 160
_MOST_DEVICES = 128
_EVENT_KINDS = {
    wire.GPU_EVENT_KIND_XID: GpuEventKind.XID,
    wire.GPU_EVENT_KIND_ECC: GpuEventKind.ECC,
    wire.GPU_EVENT_KIND_LOST: GpuEventKind.LOST,
    wire.GPU_EVENT_KIND_NVLINK_DOWN: GpuEventKind.NVLINK_DOWN,
}


def apply_examination(rank: Rank, told: wire.Examination, now: float) -> None:
    known = rank.examination = rank.examination or Examination(now, 0)
    # An agent that starts again has forgotten the last sign of work, and we have not.
    known.workless_s += now - known.heard_at
    known.heard_at, known.watched_s, known.in_kernel = now, told.watched_ns / 1e9, told.in_kernel
    known.obstacle = plain(told.obstacle, _LONGEST_LINE)
    if told.work:
        known.work, known.workless_s = plain(told.work), told.work_age_ns / 1e9
    if told.stack:
        known.stack = tuple(plain(line, _LONGEST_LINE) for line in told.stack[:_MOST_LINES])


def apply_survey(rank: Rank, told: wire.Survey, now: float) -> None:
    known = rank.survey = rank.survey or Survey(now)
    known.heard_at, known.watched_s, known.still_s = now, told.watched_ns / 1e9, told.still_ns / 1e9
    if told.links:
        known.routes = {
            Route(link.communicator, link.peer, link.channel, link.sending): Steps(
                link.posted, link.moved, link.done, link.peer_wait
            )
            for link in told.links
        }
    if told.HasField("sockets"):
        known.endpoints = {plain(local.address): frozenset(local.ports) for local in told.sockets.local}
        known.stuck = tuple(
            StuckConnection(
                plain(one.address),
                plain(one.peer_address),
                one.peer_port,
                one.queued_bytes,
                one.retries,
                plain(one.interface),
            )
            for one in told.sockets.stuck
        )


def apply_latecomer(attempt: Attempt, told: wire.Latecomer, host: str, now: float) -> None:
    job = attempt.job
    if told.rank in attempt.processes or told.rank >= (job.world_size or 0):
        return
    rank = job.latecomers.get(told.rank)
    if rank is None or (rank.host, rank.pid) != (host, told.pid):
        rank = Rank(told.rank, host, told.pid, quiet_s=math.inf, resting=True, answers_requests=True)
        job.latecomers[told.rank] = rank
    rank.heard_at, rank.liveness = now, Liveness.STOPPED if told.stopped else Liveness.ALIVE
    apply_examination(rank, told.examination, now)


def gpu(told: wire.Gpu) -> Gpu:
    return Gpu(plain(told.uuid), told.index, plain(told.pci))


def apply_hardware(hardware: Hardware, told: wire.Hardware, now: float) -> None:
    hardware.gpus = [_gpu_health(health, now) for health in told.gpus[:_MOST_DEVICES]]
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
