"""The rule for idle jobs: all ranks have stopped outside any operation, and none shows work, for --hang-after."""

from collections import defaultdict

from ...schema.verdicts import Remedy, Severity, Verdict
from ...state.columns import marked
from ...state.members import Condition
from ..finding import Finding
from ..wording import MAX_EVIDENCE_LINES, listed
from .case import ASK_AHEAD_S, Case, idle_s

# Only time that an agent watched counts, so ranks are examined after at most this share of --hang-after.
_WATCHED_FROM = 0.15
_FRAMES_COMPARED = 3


def find_stalled_job(case: Case) -> list[Finding]:
    job, table, members, ranks = case.job, case.job.rank_table, case.job.member_table, case.job.rank_table.views
    quiet_s = float((table.quiet_s * table.is_quiet).min()) if ranks else 0.0
    if len(case.graph.waits) or quiet_s < min(case.stall_limit_s, job.hang_after_s * _WATCHED_FROM):
        return []
    if (table.quiet_s < case.planned_s).any():
        return []
    in_world = marked(members.rank[~members.has(Condition.CLOSED)], len(ranks) + 1)[:-1]
    present = ~(table.stopped | table.gone | table.silent(case.now))
    if len(ranks) < (job.world_size or 0) or not (in_world & present).all():
        return []
    trains = bool(table.steps.any())
    if not trains and quiet_s < job.hang_after_s - ASK_AHEAD_S:
        return []  # an inference server is often idle, and is not worth watching
    case.requests.examine.update(job.ranks)
    if quiet_s < job.hang_after_s:
        return []
    watched = all(rank.examination and rank.examination.watched_s for rank in ranks)
    if not watched or any(case.is_working(rank, 0) is not False for rank in ranks):
        return []
    in_kernel = [rank for rank in ranks if rank.examination and rank.examination.in_kernel]
    idle_throughout = min(map(idle_s, ranks)) >= job.hang_after_s
    if trains and not idle_throughout:
        return []
    places = defaultdict(list)
    for rank in ranks:
        if rank.examination and rank.examination.stack:
            places[", from ".join(rank.examination.stack[:_FRAMES_COMPARED])].append(rank)
    broken = trains or (bool(in_kernel) and idle_throughout)
    sleeping = [f"In uninterruptible sleep: {listed(in_kernel)}."] if in_kernel else []
    stacks = [f"{listed(there).capitalize()}: {place}." for place, there in list(places.items())[:MAX_EVIDENCE_LINES]]
    finding = Finding(
        verdict=Verdict.ALL_STALLED,
        severity=Severity.CRITICAL if broken else Severity.INFO,
        remedy=Remedy.INVESTIGATE if broken else Remedy.NONE,
        anchor=f"all:{sum(rank.operations for rank in ranks)}",
        since=case.now - quiet_s,
        hung=broken,
        summary=f"All {len(ranks)} ranks have been outside any operation for {quiet_s:.0f} s, making no progress.",
        evidence=(*sleeping, *stacks, "No rank waits for another, so no rank is named."),
        path=(
            "Is an operation stuck? No.",
            f"Have all ranks stopped? Yes: for {quiet_s:.0f} s (--hang-after is {job.hang_after_s:.0f} s).",
            f"Has the job made an optimizer step? {'Yes' if trains else 'No'}.",
        ),
        action="Check what they all depend on: the file system, the data service, a licence or logging server."
        if broken
        else "Nothing, if this is a server with no requests. Otherwise check what all of its ranks depend on.",
    )
    return [finding]
