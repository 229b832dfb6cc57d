"""Ranks that no agent reports. That is missing telemetry, and points at a host only if the job stops too."""

from ..state._job import Job, Liveness, Rank
from ._case import LINES_OF_EVIDENCE, Case
from ._finding import Finding, listed, numbers
from ._late import late
from ._wait import Wait

# Longer than an agent takes to restart.
_WORTH_A_WORD_S = 6.0
# Nodes of a large job start this far apart, and until its ranks start nothing is known of a node.
_START_SKEW_S = 60.0
_CHECK_AGENTS = (
    "Check that every node is up and reports to this analyzer, through `ccld agent` or `ccld run --analyzer`."
)


def find_silence(job: Job, now: float) -> list[Finding]:
    alive = (rank for rank in job.ranks.values() if not rank.gone)
    silent = [rank for rank in alive if now - rank.heard_at >= _WORTH_A_WORD_S]
    if not silent:
        return []
    first = min(silent, key=lambda rank: (rank.heard_at, rank.number))
    return [
        Finding(
            kind="undetermined",
            cause="telemetry_missing",
            severity="warning",
            remedy="investigate",
            anchor=f"silent:{first.number}:{first.progress}",
            since=first.heard_at,
            summary=f"Nothing has been heard from {_hosts(silent)} for {now - first.heard_at:.0f} s, so "
            f"{listed(silent)} cannot be seen.",
            evidence=("No rank that ccld can see is stuck waiting for them.",),
            path=("Is every rank reported? No.", "Do the waits end at those that are not? No."),
            action=f"Restart `ccld agent` on {_hosts(silent)}. This says nothing against the job's ranks.",
        )
    ]


def find_lost_hosts(case: Case) -> list[Finding]:
    def is_overdue(wait: Wait) -> bool:
        return wait.waited_s >= case.patience_s or bool(wait.failed_on)

    ends = (node for node in case.graph if isinstance(node, Rank) and node.silent(case.now))
    needed = [rank for rank in ends if any(map(is_overdue, case.lacking(rank)))]
    known = [rank for rank in needed if rank.number in case.job.ranks]
    if lost := {rank.host for rank in known if rank.liveness is not Liveness.WITHDRAWN}:
        suspects = [rank for rank in case.job.ranks.values() if rank.host in lost and rank.silent(case.now)]
        finding = _lost_host(case, suspects)
    elif unseen := [wait for wait in case.waits if wait.unknown and wait.certain and wait.waited_s >= case.patience_s]:
        finding = _out_of_sight(case, unseen)
    elif known or (needed and case.scene(needed).waited_s >= min(_START_SKEW_S, case.job.hang_after_s)):
        if known or 2 * len(needed) >= (case.job.world_size or 0):
            finding = _out_of_sight(case, [wait for rank in needed for wait in case.lacking(rank)])
        else:
            finding = late(case, "never_joined", needed, convicted=False)
    else:
        return []
    case.explained.update(case.job.ranks.values())
    return [finding]


def _lost_host(case: Case, suspects: list[Rank]) -> Finding:
    scene, hosts = case.scene(suspects), _hosts(suspects)
    silent_s = case.now - max(rank.heard_at for rank in suspects)
    ran_on_s = silent_s - scene.waited_s if scene.waited_s else 0.0
    return Finding(
        kind="hardware_fault",
        cause="host",
        severity="warning",
        remedy="investigate",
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


def _out_of_sight(case: Case, waits: list[Wait]) -> Finding:
    scene = case.scene([], waits)
    return Finding(
        kind="undetermined",
        cause="telemetry_missing",
        severity="warning",
        remedy="investigate",
        summary=f"{scene.victims} in {scene.title}, for ranks that ccld cannot see.",
        evidence=("Some of the job's ranks are not reported by any agent.", *scene.holders),
        path=scene.path("Where do the waits end? At ranks with no telemetry."),
        action=_CHECK_AGENTS,
        **scene.fields(hung=False),
    )


def _hosts(ranks: list[Rank]) -> str:
    hosts = sorted({rank.host or "an unknown host" for rank in ranks})
    more = len(hosts) - LINES_OF_EVIDENCE
    return ", ".join(hosts[:LINES_OF_EVIDENCE]) + (f" and {more} more" if more > 0 else "")
