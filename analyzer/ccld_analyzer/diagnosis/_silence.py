"""Ranks that no agent reports. That is missing telemetry, and points at a host only if the job stops too."""

from collections.abc import Collection

from ..schema.verdicts import Remedy, Severity, Verdict
from ..state.columns import Column, marked
from ..state.job import Job
from ..state.ranks import Liveness, Rank, unheard
from ._case import Case
from ._late import late
from .finding import Finding, numbers
from .wording import MAX_EVIDENCE_LINES, listed

# Longer than an agent takes to restart.
_WORTH_A_WORD_S = 6.0
# Nodes of a large job start this far apart, and until its ranks start nothing is known of a node.
_START_SKEW_S = 60.0
# An agent reports a dead rank for this long.
_DEAD_RING_KEPT_S = 600.0
_CHECK_AGENTS = (
    "Check that every node is up and reports to this analyzer, through `ccld agent` or `ccld run --analyzer`."
)


def find_silence(job: Job, now: float) -> list[Finding]:
    ranks = job.rank_table
    silent = ranks.at(~ranks.gone & (now - ranks.received_at >= _WORTH_A_WORD_S))
    if not silent:
        return []
    first = min(silent, key=lambda rank: (rank.received_at, rank.number))
    return [
        Finding(
            verdict=Verdict.TELEMETRY_MISSING,
            severity=Severity.WARNING,
            remedy=Remedy.INVESTIGATE,
            anchor=f"silent:{first.number}:{first.progress}",
            since=first.received_at,
            summary=f"Nothing has been heard from {_hosts(silent)} for {now - first.received_at:.0f} s, so "
            f"{listed(silent)} cannot be seen.",
            evidence=("No rank that ccld can see is stuck waiting for them.",),
            path=("Is every rank reported? No.", "Do the waits end at those that are not? No."),
            action=f"Restart `ccld agent` on {_hosts(silent)}. This says nothing against the job's ranks.",
        )
    ]


def find_unheard(job: Job, recalled: Collection[int], now: float) -> list[Finding]:
    """`recalled` are ranks that only an earlier analyzer has heard."""
    # Where no rank has made a call for so long, the others may have ended, and their rings have been deleted.
    if not recalled or (job.rank_table.gone | (job.rank_table.quiet_s >= _DEAD_RING_KEPT_S)).all():
        return []
    return [
        Finding(
            verdict=Verdict.TELEMETRY_MISSING,
            severity=Severity.WARNING,
            remedy=Remedy.INVESTIGATE,
            anchor=f"unheard:{min(recalled)}:{job.ranks[min(job.ranks)].progress}",
            since=now,
            summary=f"Nothing has been heard of {listed(map(unheard, recalled))} since the analyzer took over the job.",
            evidence=(
                "No rank that ccld can see is stuck waiting for them.",
                f"A rank that ended over {_DEAD_RING_KEPT_S / 60:.0f} minutes ago is not reported either.",
            ),
            path=("Is every rank reported? No.", "Do the waits end at those that are not? No."),
            action=f"{_CHECK_AGENTS} This says nothing against the job's ranks.",
        )
    ]


def find_lost_hosts(case: Case) -> list[Finding]:
    graph, waits = case.graph, case.graph.waits
    overdue = case.overdue | (waits.failures > 0)
    ends = graph.ranks_at(marked(graph.lacked.rank[overdue[graph.lacked.wait]], len(graph.ranks)) & case.silent)
    needed = [rank for rank in ends if rank.silent(case.now)]
    known = [rank for rank in needed if rank.number in case.job.ranks]
    if lost := {rank.host for rank in known if rank.liveness is not Liveness.WITHDRAWN}:
        suspects = [rank for rank in case.job.ranks.values() if rank.host in lost and rank.silent(case.now)]
        finding = _lost_host(case, suspects)
    elif (unseen := (waits.unknown > 0) & waits.certain & case.overdue).any():
        finding = _out_of_sight(case, unseen)
    elif known or (needed and case.scene(needed).waited_s >= min(_START_SKEW_S, case.job.hang_after_s)):
        if known or 2 * len(needed) >= (case.job.world_size or 0):
            finding = _out_of_sight(case, graph.waits_lacking(case.among(needed)))
        else:
            finding = late(case, Verdict.NEVER_JOINED, needed, convicted=False)
    else:
        return []
    case.explained.update(case.job.ranks.values())
    return [finding]


def _lost_host(case: Case, suspects: list[Rank]) -> Finding:
    scene, hosts = case.scene(suspects), _hosts(suspects)
    silent_s = case.now - max(rank.received_at for rank in suspects)
    ran_on_s = silent_s - scene.waited_s if scene.waited_s else 0.0
    return Finding(
        verdict=Verdict.SILENT_HOST,
        severity=Severity.WARNING,
        remedy=Remedy.INVESTIGATE,
        suspects=numbers(suspects),
        summary=f"{hosts} has gone silent, and the job has stopped; {scene.victims} in {scene.title}.",
        evidence=(
            f"Its agent was last heard {silent_s:.0f} s ago, and the waits end at its {listed(suspects)}.",
            *(
                [f"The job ran on for {ran_on_s:.0f} s after that, so the host may be up."]
                * (ran_on_s > case.patience_s)
            ),
            *scene.holders,
        ),
        path=scene.path("Where do the waits end? At ranks whose agent has gone silent."),
        action=f"See whether {hosts} answers. If not, drain it and restart the job; if so, restart `ccld agent` there.",
        **scene.fields(hung=False),
    )


def _out_of_sight(case: Case, waits: Column) -> Finding:
    scene = case.scene([], waits)
    return Finding(
        verdict=Verdict.TELEMETRY_MISSING,
        severity=Severity.WARNING,
        remedy=Remedy.INVESTIGATE,
        summary=f"{scene.victims} in {scene.title}, for ranks that ccld cannot see.",
        evidence=("Some of the job's ranks are not reported by any agent.", *scene.holders),
        path=scene.path("Where do the waits end? At ranks with no telemetry."),
        action=_CHECK_AGENTS,
        **scene.fields(hung=False),
    )


def _hosts(ranks: list[Rank]) -> str:
    hosts = sorted({rank.host or "an unknown host" for rank in ranks})
    more = len(hosts) - MAX_EVIDENCE_LINES
    return ", ".join(hosts[:MAX_EVIDENCE_LINES]) + (f" and {more} more" if more > 0 else "")
