"""Decides which Xids (NVIDIA's GPU errors) may have caused the failure, and which are from other jobs or came later."""

from enum import Enum

from ...diagnosis.finding import Finding
from ...diagnosis.gpu_events import FALLEN_XID, HARDWARE_XIDS, is_of_hardware, spelled
from ...schema.verdicts import VerdictClass
from ..evidence import Xid
from .hardware_events import as_event, owner_of_gpu, rank_of_gpu
from .rebuilt_job import RebuiltJob
from .undetermined import shows_trouble, undetermined_finding

_MAX_HOSTS = 4


class Doubt(Enum):
    """A reason not to blame an Xid for the failure."""

    UNUSED = "No rank of the job used that GPU."
    NO_FAILURE = "The files show no failure of the job."
    UNTIED = "No file shows that the job ran on that host."
    ELSEWHERE = "The other files point to another rank."


def doubt_about(state: RebuiltJob, findings: list[Finding], xid: Xid) -> Doubt | None:
    """Return why this Xid should not be blamed, or None. `findings` are what the files show without any Xid."""
    processes = state.evidence.processes
    if not processes:
        return None
    own = owner_of_gpu(state, xid)
    possible = (one for one in processes.values() if _may_be(one.host, xid.host) and _may_be(one.pci, xid.pci))
    users = [own] if own else list(possible)
    if not users and len(processes) == state.evidence.world_size:
        return Doubt.UNUSED
    if not (shows_trouble(state) or any(finding.kind != VerdictClass.UNDETERMINED for finding in findings)):
        return Doubt.NO_FAILURE
    named = {rank for finding in findings for rank in finding.named}
    if not (own or (xid.host and any(one.host == xid.host for one in processes.values()))):
        return Doubt.UNTIED if any(finding.culprits for finding in findings) or (named and xid.late) else None
    fits = not named or any(one.rank in named for one in users) or (not own and bool(named - processes.keys()))
    return None if fits or not (xid.undated or xid.late) else Doubt.ELSEWHERE


def _may_be(one: str | None, other: str | None) -> bool:
    return one is None or other is None or one == other


def suspected_gpus(state: RebuiltJob, doubts: dict[Xid, Doubt]) -> list[Finding]:
    """Return an undetermined finding for failed GPUs that may have stopped the job, though no file proves it."""
    xids = [
        xid
        for xid, why in doubts.items()
        if is_of_hardware(as_event(xid))
        and (
            (why is Doubt.NO_FAILURE and (xid.code == FALLEN_XID or not xid.undated))
            or (why is Doubt.UNTIED and not (xid.undated or xid.late))
        )
    ]
    if not xids:
        return []
    first, hosts = xids[0], sorted({xid.host or "the host that wrote the kernel log" for xid in xids})
    meaning = HARDWARE_XIDS.get(first.code) or spelled(as_event(first))
    what = f"A GPU on {first.host or 'an unknown host'} had Xid {first.code} ({meaning})"
    return [
        undetermined_finding(
            anchor="",
            suspects=tuple(sorted({rank_of_gpu(state, xid).number for xid in xids})),
            summary=f"{what}; the files do not show that it stopped the job.",
            evidence=(),
            path=("Has a GPU failed? Yes.", f"Did that stop the job? Not known. {doubts[first].value}"),
            action=f"Drain {', '.join(hosts[:_MAX_HOSTS])} only if the job ran there at the time of the Xid, or if "
            "`nvidia-smi` there still shows an error.",
        )
    ]
