"""Puts the kernel's and NCCL's words on GPUs and links into the job's state."""

from ..state.hardware import Gpu, GpuEvent, GpuEventKind, GpuHealth, Hardware, Port
from ..state.job import BrokenLink
from ..state.ranks import Rank
from ._state import State
from .evidence import LinkError, LinkTrouble, Process, Xid

MOST_EVENTS = 256


def add_hardware(state: State, xids: list[Xid]) -> None:
    evidence = state.evidence
    for xid in xids:
        rank = gpu_of(state, xid)
        _add_xid(state, rank, state.strangers.get(rank.number) or evidence.processes[rank.number], xid)
    # A peer that has died acknowledges nothing either.
    if not state.dead and not any(rank.hardware for rank in state.job.ranks.values()):
        _add_links(state, evidence.link_errors[:MOST_EVENTS])


def gpu_of(state: State, xid: Xid) -> Rank:
    """The rank that ran on it, or else a stranger."""
    strangers = (one for one in state.strangers.values() if (one.host, one.pci) == (xid.host, xid.pci))
    process = owner(state, xid) or next(strangers, None) or state.strangers[state.stranger(xid.host).number]
    process.pci = process.pci or xid.pci
    return state.rank(process.rank)


def owner(state: State, xid: Xid) -> Process | None:
    processes = state.evidence.processes.values()
    near = [process for process in processes if xid.host is None or process.host in (xid.host, None)]
    by_pid = [process for process in near if xid.pid and process.pid == xid.pid and process.pci in (None, xid.pci)]
    # Hosts are built alike, so an address alone fits a rank on each.
    one_host = len({process.host for process in processes}) == 1 and len(processes) == state.evidence.world_size
    by_address = [one for one in near if one.pci == xid.pci and (one.host == xid.host if xid.host else one_host)]
    return next((found[0] for found in (by_pid, by_address) if len(found) == 1), None)


def as_event(xid: Xid, at: float = 0.0) -> GpuEvent:
    if xid.action is not None:
        return GpuEvent(GpuEventKind.RECOVERY_ACTION, xid.action, at, xid.undated)
    return GpuEvent(GpuEventKind.XID, xid.code, at, xid.undated)


def _add_xid(state: State, rank: Rank, process: Process, xid: Xid) -> None:
    rank.gpu = Gpu(process.gpu_uuid or "", -1 if process.gpu_index is None else process.gpu_index, xid.pci)
    earlier = rank.hardware.gpus[0].events if rank.hardware else ()
    # It is of the time of the failure, or undated.
    event = as_event(xid, rank.liveness_at if rank.dead else rank.moved_at)
    rank.received_at = rank.liveness_at if rank.dead else rank.received_at
    rank.hardware = Hardware([GpuHealth(rank.gpu, (*earlier, event))])
    rank.table.failing[rank.row] |= state.failed and not rank.dead


def _add_links(state: State, errors: list[LinkError]) -> None:
    # A link is its host's, so any rank that has complained there can stand for a peer on it.
    unplaced = {error.host: state.rank(error.rank) for error in errors if error.host and error.rank is not None}

    def end(number: int | None, host: str) -> Rank:
        if number is not None:
            return state.rank(number)
        return unplaced.get(host) or unplaced.setdefault(host, state.stranger(host or None))

    for error in errors:
        if error.trouble is LinkTrouble.RETRIES_EXCEEDED:
            peer = end(error.peer_rank, error.peer_host or error.peer_address)
            if peer is not (sender := end(error.rank, error.host or "")):
                state.job.broken_links.append(BrokenLink(sender, peer, log_says(error.line), error.device))
    for error in errors:
        if error.trouble is LinkTrouble.PORT_DOWN and error.host:
            for rank in (rank for rank in state.job.ranks.values() if rank.host == error.host):
                rank.hardware = Hardware(ports=[Port(error.device or "?", "down", rank.moved_at)])


def log_says(line: str) -> str:
    return f"A log says: {line.strip()}"
