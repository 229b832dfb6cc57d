"""The rule for failed GPUs: a rank has stopped, and NVML or the kernel reports a hardware fault on its GPU."""

from collections.abc import Iterator

from ...schema.verdicts import Remedy, Severity, Verdict
from ...state.hardware import GpuEvent, GpuEventKind, GpuHealth
from ...state.ranks import Rank
from ..finding import Finding, hosts_of
from ..gpu_events import FALLEN_XID, NVLINK_XID, SLOWDOWNS, identified, is_narrow, is_of_hardware, spelled
from ..wording import MAX_EVIDENCE_LINES, host_names, listed, located
from .case import Case
from .scene import Scene

# NVML reports these only while the GPU still needs the reset or recovery.
_DEMANDS = (GpuEventKind.RECOVERY_ACTION, GpuEventKind.RESET_REQUIRED)
# A rank survived any event that came more than this long before it stopped.
_MAX_LEAD_S = 10.0


def find_failed_gpus(case: Case) -> list[Finding]:
    stopped = case.job.rank_table.at(case.job.rank_table.is_quiet)
    beside_events = (rank for rank in stopped if rank.hardware and rank.hardware.eventful)
    faults = {rank: found for rank in beside_events if (found := list(_faults(case, rank)))}
    # On each host, name only the GPUs with the surest fault.
    weights = {rank: max(map(_weight, events)) for rank, events in faults.items()}
    heaviest = {rank.host: weights[rank] for rank in sorted(weights, key=weights.__getitem__)}
    ranks = [rank for rank, weight in weights.items() if weight == heaviest[rank.host]]
    case.explained.update(faults)
    return [_finding(case, {rank: faults[rank] for rank in ranks})] if ranks else []


def host_notes(case: Case, rank: Rank) -> Iterator[str]:
    """Yield notes on a named rank's hardware that are worth knowing, but prove no fault."""
    if not case.job.coverage.has_gpu_state:
        return  # there are only log lines, which the report quotes as they are
    own = _health(rank)
    for health in rank.hardware.gpus if rank.hardware else ():
        gpu = f"GPU {health.gpu.number} on {rank.host}"
        if health.unresponsive:
            yield f"NVML does not answer for {gpu}."
        for event in health.events[-MAX_EVIDENCE_LINES:]:
            if health is own and event.kind in _DEMANDS:
                yield f"{gpu}: {spelled(event)}."
            elif event.kind is GpuEventKind.LOST or (health is own and (event.undated or _is_recent(rank, event))):
                yield f"{gpu}: {spelled(event)}{', perhaps long ago' if event.undated else ''}."
    if rank.hardware and any(member.communicator.gpu_clock for member in rank.members.values()):
        for collector, error in rank.hardware.errors.items():
            yield f"The {collector} collector on {rank.host} says: {error.rstrip('.')}."
    if own and own.throttle_reasons & SLOWDOWNS:
        yield f"Its GPU is throttled by heat or power, to {own.sm_mhz} of {own.max_sm_mhz} MHz."
    if own and is_narrow(own):
        yield f"Its GPU's PCIe link is x{own.pcie_width}, but could be x{own.max_pcie_width}."


def _health(rank: Rank) -> GpuHealth | None:
    gpus = rank.hardware.gpus if rank.hardware and rank.gpu else ()
    return next((health for health in gpus if rank.gpu and health.gpu.uuid == rank.gpu.uuid), None)


def _demands(rank: Rank) -> list[GpuEvent]:
    health = _health(rank)
    return [event for event in health.events if event.kind in _DEMANDS] if health else []


def _faults(case: Case, rank: Rank) -> Iterator[GpuEvent]:
    """Yield the events on a stopped rank's GPU that explain why it stopped."""
    health = _health(rank) if rank.is_quiet and not rank.silent(case.now) else None
    if health is None or not health.events:
        return
    waits = [*case.graph.lacking(rank), *case.graph.holding(rank)]
    finished = rank.dead and not (rank.exit_code or rank.signal or rank.exception or waits)
    broken = rank.dead or rank.failed or any(case.graph.waits.waited_s[waits] >= case.stall_limit_s)
    for event in health.events if not finished else ():
        if rank.dead and event.at > rank.liveness_at + _MAX_LEAD_S:
            continue  # it happened to the GPU's next user
        if event.kind is GpuEventKind.LOST or (event.kind, event.value) == (GpuEventKind.XID, FALLEN_XID):
            if event.at >= rank.born_at - _MAX_LEAD_S:
                yield event
        elif broken and _is_current(case, event) and _is_recent(rank, event) and is_of_hardware(event):
            yield event


def _is_current(case: Case, event: GpuEvent) -> bool:
    """Return whether a GPU event may still apply: it has a time, or it is a reset that NVML is asking for now."""
    # An undated request in a log does not count, because that reset may have been done long ago.
    return not event.undated or (event.kind in _DEMANDS and case.job.coverage.has_gpu_state)


def _is_recent(rank: Rank, event: GpuEvent) -> bool:
    return event.at >= rank.moved_at - _MAX_LEAD_S


def _weight(event: GpuEvent) -> int:
    """Rate how surely an event shows a fault of its own GPU, from 0 to 2.

    A GPU that fails takes its neighbours' links down with it, and may leave them in need of a reset.
    """
    if event.kind is GpuEventKind.NVLINK_DOWN or (event.kind, event.value) == (GpuEventKind.XID, NVLINK_XID):
        return 0
    return 1 if event.kind in _DEMANDS else 2


def _finding(case: Case, faults: dict[Rank, list[GpuEvent]]) -> Finding:
    graph, ranks = case.graph, sorted(faults, key=lambda rank: rank.number)
    waits = {wait for rank in ranks for wait in graph.select(graph.lacking(rank)) or graph.select(graph.holding(rank))}
    scene, what = Scene.around(case, ranks, waits), spelled(min(faults[ranks[0]], key=lambda one: one.kind in _DEMANDS))
    lines = [
        f"{listed([rank]).capitalize()}'s {identified(rank.gpu)}: {spelled(event)}."
        for rank in ranks
        for event in (*faults[rank], *_demands(rank))
        if rank.gpu
    ]
    return scene.finding(
        Verdict.GPU_FAULT,
        sure=True,
        severity=Severity.CRITICAL,
        remedy=Remedy.DRAIN_HOST,
        fallback_anchor=f"gpu:{ranks[0].number}",
        seen_by_agents=hosts_of(ranks),
        summary=f"{located(ranks)}: the GPU has failed ({what}); {scene.victims}.",
        evidence=(*list(dict.fromkeys(lines))[:MAX_EVIDENCE_LINES], *scene.who_waits),
        path=scene.path(f"Has the GPU of a stopped rank failed? Yes: that of {listed(ranks)} ({what})."),
        action=f"Drain {host_names(ranks)} and restart the job. Save `nvidia-bug-report.sh` output before the reset.",
    )
