"""Has the engine judge the evidence, and keeps its findings within what files can prove."""

import re
from dataclasses import replace

from ..diagnosis.engine import assess
from ..diagnosis.finding import Finding
from ..schema.verdicts import MISMATCHES, Remedy, Verdict, VerdictClass
from ._hardware import MOST_EVENTS, add_hardware, log_says
from ._state import NOW, State
from ._undecided import advice, spelled, undecided
from ._xids import Doubt, doubt, suspected_gpus
from .evidence import Evidence, LinkTrouble, Xid

_NOTES = 4
_CHECK_LINKS = "Drain nothing yet. See whether the suspects' processes were alive. If so, check their NICs and cables."


def judge(evidence: Evidence) -> list[Finding]:
    return judge_state(State(evidence))


def judge_state(state: State) -> list[Finding]:
    """Ranks that no file tells have the numbers of `state.strangers`."""
    evidence, doubts = state.evidence, {}
    if xids := [xid for xid in evidence.xids if not xid.old][-MOST_EVENTS:]:
        without = _findings(bare := State(evidence), [])
        doubts = {xid: why for xid in xids if (why := doubt(bare, without, xid))}
    findings = _findings(state, [xid for xid in xids if xid not in doubts]) + suspected_gpus(state, doubts)
    on_xids = xid_notes(evidence, doubts)
    return [_worded(state, finding, on_xids) for finding in findings]


def xid_notes(evidence: Evidence, doubts: dict[Xid, Doubt]) -> list[str]:
    return [
        f"Xid {xid.code} on {xid.host or 'an unknown host'}, PCI {xid.pci}{f', {xid.when}' * bool(xid.when)}."
        + (f" {doubts[xid].value}" if xid in doubts else "")
        for xid in sorted(evidence.xids, key=lambda xid: (xid.old, doubts.get(xid) is Doubt.UNUSED))[:_NOTES]
    ]


def _findings(state: State, xids: list[Xid]) -> list[Finding]:
    add_hardware(state, xids)
    findings = assess(state.job, NOW, timed=False).findings
    proven = [_qualified(state, finding) for finding in findings if _stands(state, finding)]
    doubted = [rank for finding in findings if not _stands(state, finding) for rank in finding.named]
    if not proven and (open_question := undecided(state, doubted)):
        proven = [open_question]
    return proven


def _stands(state: State, finding: Finding) -> bool:
    evidence = state.evidence
    if finding.verdict is Verdict.GPU_FAULT or finding.verdict in MISMATCHES or finding.verdict is Verdict.DEAD_LINK:
        return True
    if finding.kind == VerdictClass.UNDETERMINED or finding.verdict is Verdict.LATE_UNKNOWN:
        return False
    # A busy job's counts differ too, and a dump is taken for a reason.
    stopped = state.stood_still or state.dead or any(process.dumped for process in evidence.processes.values())
    if finding.kind == VerdictClass.HARDWARE_FAULT:
        return bool(stopped) and finding.communicator in state.seen_whole and not evidence.unsure
    # Where most ranks have not made a call, those that have may be the odd ones.
    most = finding.verdict in (Verdict.STALLED, Verdict.DEVICE_STALLED) and 2 * len(finding.culprits) > state.size
    return bool(stopped) and not most and not (evidence.unsure and finding.kind == VerdictClass.NOT_ENTERED)


def _qualified(state: State, finding: Finding) -> Finding:
    evidence = state.evidence
    # A call that differs does so at whatever moments the dumps were taken.
    timeless = evidence.still_running and finding.verdict in MISMATCHES and not evidence.ranks_guessed
    if finding.verdict is Verdict.DEAD_LINK:
        finding = _between_hosts(state, finding)
        ports_down = any(error.trouble is LinkTrouble.PORT_DOWN for error in evidence.link_errors)
        if finding.culprits and not ports_down:
            why = "A peer that was killed, or whose host went down, stops answering just as one with a dead link does."
            return _demoted(replace(finding, evidence=(why, *finding.evidence), action=_CHECK_LINKS))
    elif evidence.unsure and finding.verdict is not Verdict.GPU_FAULT and not timeless:
        return _demoted(finding)
    if finding.verdict is Verdict.EXITED and not finding.culprits:
        return replace(finding, action=f"{finding.action} {advice(state, set(finding.suspects))}")
    return finding


def _between_hosts(state: State, finding: Finding) -> Finding:
    """NCCL's warnings name addresses, and seldom ranks."""
    if state.strangers.keys().isdisjoint(finding.named):
        return finding
    hosts = {rank: state.job.ranks[rank].host for rank in finding.named}
    known = sorted(set(filter(None, hosts.values())))
    where = ", ".join(known[:_NOTES]) + f" and {len(known) - _NOTES} more" * (len(known) > _NOTES)
    return replace(
        finding,
        suspects=tuple(rank for rank in finding.suspects if hosts[rank] or rank not in state.strangers),
        summary=f"NCCL's data went unacknowledged on a link of {where or 'a host that the logs do not name'}.",
        action=finding.action if finding.culprits else _CHECK_LINKS,
    )


def _demoted(finding: Finding) -> Finding:
    return replace(
        finding,
        culprits=(),
        suspects=tuple(sorted(finding.named)),
        remedy=Remedy.INVESTIGATE,
        path=(*finding.path, "Can the files be trusted to convict? No."),
    )


def _worded(state: State, finding: Finding, on_xids: list[str]) -> Finding:
    """Adds what the files say of the named ranks, and takes our own numbers out of the text."""
    evidence = state.evidence
    named = [evidence.processes[rank] for rank in finding.named[:_NOTES] if rank in evidence.processes]
    notes = [remark for process in named for remark in process.remarks[:_NOTES]]
    if finding.kind != VerdictClass.UNDETERMINED:
        notes += [log_says(one.death.line) for one in named if one.rank in state.dead and one.death and one.death.line]
    if finding.verdict is Verdict.STALLED and (undumped := [process.rank for process in named if not process.dumped]):
        notes.append(f"With no dump of {spelled(undumped)}, a wait in a group that no file mentions would not be seen.")
    notes += on_xids
    if stacked := [process.rank for process in named if process.stack and process.dumped]:
        notes.append(f"The stack of {spelled(stacked)} is that of its last recorded call.")

    def plain(text: str) -> str:
        if state.strangers:
            text = re.sub(r"(?<![\w.:<=])\d{6}\b", lambda n: "?" if int(n[0]) in state.strangers else n[0], text)
        return re.sub(r"\b([Rr])ank \?", lambda n: f"{'A' if n[1] == 'R' else 'a'}n unknown rank", text)

    return replace(
        finding,
        waiting=tuple(rank for rank in finding.waiting if rank not in state.strangers),
        summary=plain(finding.summary),
        evidence=(*map(plain, finding.evidence), *dict.fromkeys(notes)),
        path=tuple(map(plain, finding.path)),
        action=plain(finding.action),
    )
