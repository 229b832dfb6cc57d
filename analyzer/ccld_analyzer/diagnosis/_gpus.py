"""GPUs that have failed, by NVML's own word, under ranks that have stopped."""

from collections.abc import Iterator

from ..state._hardware import Gpu, GpuEvent, GpuEventKind, GpuHealth
from ..state._ranks import Rank
from ._case import LINES_OF_EVIDENCE, Case
from ._finding import Finding, listed, located, numbers

FALLEN_XID = 79
HARDWARE_XIDS = {
    48: "a double-bit ECC error",
    62: "its micro-controller has halted",
    64: "a row of memory could not be remapped",
    74: "an NVLink error",
    FALLEN_XID: "it has fallen off the bus",
    94: "a contained ECC error",
    95: "an uncontained ECC error",
    119: "its system processor timed out",
    120: "its system processor failed",
    140: "an unrecovered ECC error",
}
_APPLICATION_XIDS = (13, 31, 43, 45)
# An event that came longer than this before the rank stopped is one that the rank survived.
_LEADS_BY_S = 10.0
# NVML's reasons that mean a sick GPU: hardware slowdown, thermal slowdown of both kinds, and the power brake.
SLOWDOWNS = 0x8 | 0x20 | 0x40 | 0x80


def find_failed_gpus(case: Case) -> list[Finding]:
    stopped = case.job.rank_table.at(case.job.rank_table.resting)
    beside_events = (rank for rank in stopped if rank.hardware and rank.hardware.eventful)
    faults = {rank: found for rank in beside_events if (found := list(_faults(case, rank)))}
    # A GPU that fails takes its neighbours' links down with it.
    sick_hosts = {rank.host for rank, events in faults.items() if not all(map(_is_about_nvlink, events))}
    ranks = [
        rank for rank, events in faults.items() if rank.host not in sick_hosts or not all(map(_is_about_nvlink, events))
    ]
    case.explained.update(faults)
    return [_finding(case, {rank: faults[rank] for rank in ranks})] if ranks else []


def host_notes(case: Case, rank: Rank) -> Iterator[str]:
    """What a reader should know of a named rank's hardware, though it convicts nothing."""
    if case.job.from_files:
        return  # the kernel's own lines are quoted
    own = _health(rank)
    for health in rank.hardware.gpus if rank.hardware else ():
        gpu = f"GPU {health.gpu.number} on {rank.host}"
        if health.unresponsive:
            yield f"NVML does not answer for {gpu}."
        for event in health.events[-LINES_OF_EVIDENCE:]:
            if event.kind is GpuEventKind.LOST or (health is own and (event.undated or _is_recent(rank, event))):
                yield f"{gpu}: {spelled(event)}{', perhaps long ago' if event.undated else ''}."
    if rank.hardware and any(member.communicator.gpu_clock for member in rank.members.values()):
        for collector, error in rank.hardware.errors.items():
            yield f"The {collector} collector on {rank.host} says: {error.rstrip('.')}."
    if own and own.throttle_reasons & SLOWDOWNS:
        yield f"Its GPU is throttled by heat or power, to {own.sm_mhz} of {own.max_sm_mhz} MHz."
    if own and is_narrow(own):
        yield f"Its GPU's PCIe link is x{own.pcie_width}, of x{own.max_pcie_width}."


def _health(rank: Rank) -> GpuHealth | None:
    gpus = rank.hardware.gpus if rank.hardware and rank.gpu else ()
    return next((health for health in gpus if rank.gpu and health.gpu.uuid == rank.gpu.uuid), None)


def _faults(case: Case, rank: Rank) -> Iterator[GpuEvent]:
    health = _health(rank) if rank.resting and not rank.silent(case.now) else None
    if health is None or not health.events:
        return
    waits = [*case.graph.lacking(rank), *case.graph.holding(rank)]
    finished = rank.dead and not (rank.exit_code or rank.signal or rank.exception or waits)
    broken = rank.dead or rank.failed or any(case.graph.waits.waited_s[waits] >= case.patience_s)
    for event in health.events if not finished else ():
        if rank.dead and event.at > rank.liveness_at + _LEADS_BY_S:
            continue  # it struck the GPU's next user
        if event.kind is GpuEventKind.LOST or (event.kind, event.value) == (GpuEventKind.XID, FALLEN_XID):
            if event.at >= rank.born_at - _LEADS_BY_S:
                yield event
        elif broken and not event.undated and _is_recent(rank, event) and is_of_hardware(event):
            yield event


def is_of_hardware(event: GpuEvent) -> bool:
    return event.kind is not GpuEventKind.XID or event.value in HARDWARE_XIDS


def is_narrow(health: GpuHealth) -> bool:
    return 0 < health.pcie_width < health.max_pcie_width


def _is_recent(rank: Rank, event: GpuEvent) -> bool:
    return event.at >= rank.moved_at - _LEADS_BY_S


def _is_about_nvlink(event: GpuEvent) -> bool:
    return event.kind is GpuEventKind.NVLINK_DOWN or (event.kind, event.value) == (GpuEventKind.XID, 74)


def spelled(event: GpuEvent) -> str:
    if event.kind is GpuEventKind.XID:
        meaning = "which points at the application" if event.value in _APPLICATION_XIDS else ""
        return ", ".join(filter(None, [f"Xid {event.value}", HARDWARE_XIDS.get(event.value, meaning)]))
    return {
        GpuEventKind.ECC: f"{event.value} uncorrectable ECC error{'s' * (event.value != 1)}",
        GpuEventKind.LOST: "NVML has lost it",
        GpuEventKind.NVLINK_DOWN: f"NVLink {event.value} is down",
    }[event.kind]


def identified(gpu: Gpu) -> str:
    """A log may give only the address."""
    return f"GPU{f' {gpu.number}' * (gpu.number >= 0)} ({f'{gpu.uuid}, ' * bool(gpu.uuid)}PCI {gpu.pci})"


def _finding(case: Case, faults: dict[Rank, list[GpuEvent]]) -> Finding:
    ranks = sorted(faults, key=lambda rank: rank.number)
    scene = case.scene(ranks, {wait for rank in ranks for wait in case.lacking(rank) or case.holding(rank)})
    first, what = ranks[0], spelled(faults[ranks[0]][0])
    lines = [
        f"Rank {rank.number}'s {identified(rank.gpu)}: {spelled(event)}."
        for rank in ranks
        for event in faults[rank]
        if rank.gpu
    ]
    hosts = ", ".join(sorted({rank.host or "its host" for rank in ranks})[:LINES_OF_EVIDENCE])
    return Finding(
        kind="hardware_fault",
        cause="gpu",
        severity="critical",
        remedy="drain_host",
        culprits=numbers(ranks),
        summary=f"{located(ranks)}: the GPU has failed ({what}); {scene.victims}.",
        evidence=(*list(dict.fromkeys(lines))[:LINES_OF_EVIDENCE], *scene.holders),
        path=scene.path(f"Has a GPU failed under a rank that has stopped? Yes: under {listed(ranks)} ({what})."),
        action=f"Drain {hosts} and restart the job. Keep the output of `nvidia-bug-report.sh` before the reset.",
        **scene.fields(f"gpu:{first.number}"),
    )
