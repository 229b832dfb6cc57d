"""Which Xids may have caused the failure. A kernel's log also has those of other jobs, and those that followed it."""

from enum import Enum

from ..diagnosis.finding import Finding
from ..diagnosis.gpu_events import FALLEN_XID, HARDWARE_XIDS, is_of_hardware, spelled
from ..schema.verdicts import Remedy, Severity, Verdict, VerdictClass
from ._hardware import as_event, gpu_of, owner
from ._state import NOW, State
from ._undecided import shows_trouble
from .evidence import Xid

_HOSTS_NAMED = 4


class Doubt(Enum):
    UNUSED = "No rank of the job used that GPU."
    NO_FAILURE = "The files show no failure of the job."
    UNTIED = "No file ties that host to the job."
    ELSEWHERE = "The other files point to another rank."


def doubt(state: State, findings: list[Finding], xid: Xid) -> Doubt | None:
    """`findings` are what the files show without any Xid."""
    processes = state.evidence.processes
    if not processes:
        return None
    own = owner(state, xid)
    # The ranks that may have run on it.
    users = [own] if own else [one for one in processes.values() if _may_be(one.host, xid.host)]
    users = [one for one in users if one is own or _may_be(one.pci, xid.pci)]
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


def suspected_gpus(state: State, doubts: dict[Xid, Doubt]) -> list[Finding]:
    """GPUs that have failed, and that the files neither clear nor show to have harmed the job."""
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
    first, hosts = xids[0], sorted({xid.host or "the host of the kernel's log" for xid in xids})
    meaning = HARDWARE_XIDS.get(first.code) or spelled(as_event(first))
    what = f"A GPU on {first.host or 'an unknown host'} had Xid {first.code} ({meaning})"
    return [
        Finding(
            verdict=Verdict.INSUFFICIENT_EVIDENCE,
            severity=Severity.WARNING,
            remedy=Remedy.INVESTIGATE,
            anchor="",
            since=NOW,
            suspects=tuple(sorted({gpu_of(state, xid).number for xid in xids})),
            summary=f"{what}; the files do not show that it stopped the job.",
            evidence=(),
            path=("Has a GPU failed? Yes.", f"Did that stop the job? Not known. {doubts[first].value}"),
            action=f"Drain {', '.join(hosts[:_HOSTS_NAMED])} only if the job ran there at the time of the Xid, or if "
            "`nvidia-smi` there still shows an error.",
        )
    ]
