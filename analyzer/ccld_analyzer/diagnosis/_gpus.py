"""GPUs that have failed, by NVML's own word, under ranks that have stopped."""

from collections.abc import Iterator

from ..schema.verdicts import Remedy, Severity, Verdict
from ..state._hardware import Gpu, GpuEvent, GpuEventKind, GpuHealth
from ..state._ranks import Rank
from ._case import LINES_OF_EVIDENCE, Case
from ._finding import Finding, hosts_of, listed, located, numbers

FALLEN_XID = 79
# It only announces that the recovery action has changed, perhaps to none.
RECOVERY_XID = 154
HARDWARE_XIDS = {
    46: "it has stopped processing",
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
_OTHER_XIDS = {
    **dict.fromkeys((13, 31, 43, 45), "which points at the application"),
    RECOVERY_XID: "a change of its recovery action",
}
# By NVML's numbers, which the kernel's log uses too.
_RECOVERY_ACTIONS = {
    0: "no recovery",
    1: "a reset of the GPU",
    2: "a reboot of the node",
    3: "an end to its peer-to-peer traffic",
    4: "a reset once its work is done",
    5: "a recovery of its IMEX domain",
    6: "a reset of its PCIe bus",
    7: "a reboot of the system",
}
# The other actions are also asked of healthy GPUs beside a failed one, or of a GPU that still does its work.
_RESET_ACTIONS = (1, 6)
# Actions without which the node is unfit for a new job, whichever GPU is at fault.
URGENT_ACTIONS = (*_RESET_ACTIONS, 2, 3, 7)
# These are listed only while they hold.
_STANDING = (GpuEventKind.RECOVERY_ACTION, GpuEventKind.RESET_REQUIRED)
# An event that came longer than this before the rank stopped is one that the rank survived.
_LEADS_BY_S = 10.0
# NVML's reasons that mean a sick GPU: hardware slowdown, thermal slowdown of both kinds, and the power brake.
SLOWDOWNS = 0x8 | 0x20 | 0x40 | 0x80


def find_failed_gpus(case: Case) -> list[Finding]:
    stopped = case.job.rank_table.at(case.job.rank_table.resting)
    beside_events = (rank for rank in stopped if rank.hardware and rank.hardware.eventful)
    faults = {rank: found for rank in beside_events if (found := list(_faults(case, rank)))}
    weights = {rank: max(map(_weight, events)) for rank, events in faults.items()}
    heaviest = {rank.host: weights[rank] for rank in sorted(weights, key=weights.__getitem__)}
    ranks = [rank for rank, weight in weights.items() if weight == heaviest[rank.host]]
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
            if health is own and event.kind in _STANDING:
                yield f"{gpu}: {spelled(event)}."
            elif event.kind is GpuEventKind.LOST or (health is own and (event.undated or _is_recent(rank, event))):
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


def _demands(rank: Rank) -> list[GpuEvent]:
    health = _health(rank)
    return [event for event in health.events if event.kind in _STANDING] if health else []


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
        elif broken and _is_current(case, event) and _is_recent(rank, event) and is_of_hardware(event):
            yield event


def _is_current(case: Case, event: GpuEvent) -> bool:
    """Counts an undated demand of NVML's, which still holds. One in a log may have been met long ago."""
    return not event.undated or (event.kind in _STANDING and not case.job.from_files)


def is_of_hardware(event: GpuEvent) -> bool:
    if event.kind is GpuEventKind.RECOVERY_ACTION:
        return event.value in _RESET_ACTIONS
    return event.kind is not GpuEventKind.XID or event.value in HARDWARE_XIDS


def is_narrow(health: GpuHealth) -> bool:
    return 0 < health.pcie_width < health.max_pcie_width


def _is_recent(rank: Rank, event: GpuEvent) -> bool:
    return event.at >= rank.moved_at - _LEADS_BY_S


def _weight(event: GpuEvent) -> int:
    """Rates how surely the fault is this GPU's own.

    A GPU that fails takes its neighbours' links down with it, and may leave them in need of a reset.
    """
    if event.kind is GpuEventKind.NVLINK_DOWN or (event.kind, event.value) == (GpuEventKind.XID, 74):
        return 0
    return 1 if event.kind in _STANDING else 2


def spelled(event: GpuEvent) -> str:
    if event.kind is GpuEventKind.XID:
        meaning = HARDWARE_XIDS.get(event.value) or _OTHER_XIDS.get(event.value)
        return ", ".join(filter(None, [f"Xid {event.value}", meaning]))
    return {
        GpuEventKind.ECC: f"{event.value} uncorrectable ECC error{'s' * (event.value != 1)}",
        GpuEventKind.LOST: "NVML has lost it",
        GpuEventKind.NVLINK_DOWN: f"NVLink {event.value} is down",
        GpuEventKind.RECOVERY_ACTION: f"the driver asks for {spelled_action(event.value)}",
        GpuEventKind.RESET_REQUIRED: "NVML says that it needs a reset",
    }[event.kind]


def spelled_action(action: int) -> str:
    return _RECOVERY_ACTIONS.get(action, f"recovery action {action}")


def identified(gpu: Gpu) -> str:
    """A log may give only the address."""
    return f"GPU{f' {gpu.number}' * (gpu.number >= 0)} ({f'{gpu.uuid}, ' * bool(gpu.uuid)}PCI {gpu.pci})"


def _finding(case: Case, faults: dict[Rank, list[GpuEvent]]) -> Finding:
    ranks = sorted(faults, key=lambda rank: rank.number)
    scene = case.scene(ranks, {wait for rank in ranks for wait in case.lacking(rank) or case.holding(rank)})
    first, what = ranks[0], spelled(min(faults[ranks[0]], key=lambda event: event.kind in _STANDING))
    lines = [
        f"Rank {rank.number}'s {identified(rank.gpu)}: {spelled(event)}."
        for rank in ranks
        for event in (*faults[rank], *_demands(rank))
        if rank.gpu
    ]
    hosts = ", ".join(sorted({rank.host or "its host" for rank in ranks})[:LINES_OF_EVIDENCE])
    return Finding(
        verdict=Verdict.GPU_FAULT,
        severity=Severity.CRITICAL,
        remedy=Remedy.DRAIN_HOST,
        seen_by_agents=hosts_of(ranks),
        culprits=numbers(ranks),
        summary=f"{located(ranks)}: the GPU has failed ({what}); {scene.victims}.",
        evidence=(*list(dict.fromkeys(lines))[:LINES_OF_EVIDENCE], *scene.holders),
        path=scene.path(f"Has a GPU failed under a rank that has stopped? Yes: under {listed(ranks)} ({what})."),
        action=f"Drain {hosts} and restart the job. Keep the output of `nvidia-bug-report.sh` before the reset.",
        **scene.fields(f"gpu:{first.number}"),
    )
