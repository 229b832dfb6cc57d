"""The rules for ranks that no agent reports: missing telemetry if the job goes on, and a lost host if it stops."""

from collections.abc import Collection

from ...schema.verdicts import Remedy, Severity, Verdict
from ...state.columns import Column
from ...state.job import Job
from ...state.ranks import Liveness, Rank, unheard
from ..finding import Finding
from ..wording import host_names, listed
from .case import Case
from .late_ranks import late_finding
from .scene import WAITING_FOR, Scene

# Longer than an agent takes to restart.
_REPORT_AFTER_S = 6.0
# The hosts of a large job start up to this far apart, and nothing is known of a host until its ranks start.
_START_SKEW_S = 60.0
# An agent reports a dead rank for this long.
_DEAD_RING_KEPT_S = 600.0
_CHECK_AGENTS = (
    "Check that every host is up and reports to this analyzer, through `ccld agent` or `ccld run --analyzer`."
)


def find_silence(job: Job, now: float) -> list[Finding]:
    """Report missing telemetry for ranks whose agent has stopped reporting."""
    ranks = job.rank_table
    if not (silent := ranks.at(~ranks.gone & (now - ranks.received_at >= _REPORT_AFTER_S))):
        return []
    first, hosts = min(silent, key=lambda rank: (rank.received_at, rank.number)), host_names(silent, "an unknown host")
    anchor, since = f"silent:{first.number}:{first.progress}", first.received_at
    summary = f"No report has come from {hosts} for {now - since:.0f} s, so ccld cannot see {listed(silent)}."
    return [_missing_telemetry(anchor, since, summary, f"Restart `ccld agent` on {hosts}.")]


def find_unreported_ranks(job: Job, recalled: Collection[int], now: float) -> list[Finding]:
    """Report missing telemetry for the `recalled` ranks, which were reported only before this analyzer took the job."""
    # If no rank has made a call for this long, the missing ones may have ended, and their rings have been deleted.
    if not recalled or (job.rank_table.gone | (job.rank_table.quiet_s >= _DEAD_RING_KEPT_S)).all():
        return []
    anchor = f"unheard:{min(recalled)}:{job.ranks[min(job.ranks)].progress}"
    summary = f"No agent has reported {listed(map(unheard, recalled))} since the analyzer took over the job."
    ended = f"A rank that ended over {_DEAD_RING_KEPT_S / 60:.0f} minutes ago is not reported either."
    return [_missing_telemetry(anchor, now, summary, _CHECK_AGENTS, ended)]


def _missing_telemetry(anchor: str, since: float, summary: str, action: str, *evidence: str) -> Finding:
    return Finding(
        verdict=Verdict.TELEMETRY_MISSING,
        severity=Severity.WARNING,
        remedy=Remedy.INVESTIGATE,
        anchor=anchor,
        since=since,
        summary=summary,
        evidence=("No rank that ccld can see is stuck waiting for them.", *evidence),
        path=("Do agents report every rank? No.", "Is the job waiting for the unreported ranks? No."),
        action=f"{action} This is no sign of a fault in the job's ranks.",
    )


def find_lost_hosts(case: Case) -> list[Finding]:
    """Diagnose a job that is waiting for ranks which no agent reports."""
    graph, waits = case.graph, case.graph.waits
    ends = graph.ranks_at(graph.ranks_missing_from(case.overdue | (waits.failures > 0)) & case.silent)
    needed = [rank for rank in ends if rank.silent(case.now)]
    known = [rank for rank in needed if rank.number in case.job.ranks]
    if lost := {rank.host for rank in known if rank.liveness is not Liveness.WITHDRAWN}:
        suspects = [rank for rank in case.job.ranks.values() if rank.host in lost and rank.silent(case.now)]
        finding = _lost_host(case, suspects)
    elif (unseen := (waits.unknown > 0) & waits.certain & case.overdue).any():
        finding = _waits_for_unreported(case, unseen)
    elif known or (needed and Scene.around(case, needed).waited_s >= min(_START_SKEW_S, case.job.hang_after_s)):
        if known or 2 * len(needed) >= (case.job.world_size or 0):
            finding = _waits_for_unreported(case, graph.waits_lacking(case.among(needed)))
        else:
            finding = late_finding(case, Verdict.NEVER_JOINED, needed, sure=False)
    else:
        return []
    case.explained.update(case.job.ranks.values())
    return [finding]


def _lost_host(case: Case, suspects: list[Rank]) -> Finding:
    scene, hosts = Scene.around(case, suspects), host_names(suspects, "an unknown host")
    silent_s = case.now - max(rank.received_at for rank in suspects)
    evidence = [f"Its agent last reported {silent_s:.0f} s ago, and the job is waiting for its {listed(suspects)}."]
    if scene.waited_s and (ran_on_s := silent_s - scene.waited_s) > case.stall_limit_s:
        evidence.append(f"The job kept running for {ran_on_s:.0f} s after that, so the host may be up.")
    return scene.finding(
        Verdict.SILENT_HOST,
        severity=Severity.WARNING,
        hung=False,
        summary=f"{hosts} has gone silent, and the job has stopped; {scene.victims} in {scene.title}.",
        evidence=(*evidence, *scene.who_waits),
        path=scene.path(f"{WAITING_FOR} Ranks whose agent has stopped reporting."),
        action=f"Check whether {hosts} is up. If not, drain it and restart the job. If so, restart `ccld agent` there.",
    )


def _waits_for_unreported(case: Case, waits: Column) -> Finding:
    scene = Scene.around(case, [], waits)
    return scene.finding(
        Verdict.TELEMETRY_MISSING,
        severity=Severity.WARNING,
        hung=False,
        summary=f"{scene.victims} in {scene.title}, for ranks that ccld cannot see.",
        evidence=("Some of the job's ranks are not reported by any agent.", *scene.who_waits),
        path=scene.path(f"{WAITING_FOR} Ranks that no agent reports."),
        action=_CHECK_AGENTS,
    )
