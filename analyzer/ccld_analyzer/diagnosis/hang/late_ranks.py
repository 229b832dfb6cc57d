"""The rule for late ranks: live ranks that others wait for, and that do not wait for anyone themselves."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from ...schema.verdicts import Remedy, Severity, Verdict
from ...state.answers import GpuUse
from ...state.members import Condition
from ...state.ranks import Liveness, Member, Rank
from ..finding import Finding
from ..wording import MAX_EVIDENCE_LINES, have, listed, located
from .case import Case, idle_s
from .idle_roots import idle_root_finding, may_await_request
from .late_words import late_action, late_doubts, late_state, late_tasks
from .scene import WAITING_FOR, Scene
from .shared_builds import clear_waiting_latecomers
from .waits.holds import unseen_calls

# A rank that closed a group, whose other members then failed, is exiting. After this long it is stuck.
EXIT_TAKES_S = 3.0
_PARENTS_EXAMINED = 2
_IDLE_ON_THE_HOST = (Verdict.STALLED, Verdict.LATE_UNKNOWN, Verdict.NEVER_JOINED)


def find_late_ranks(case: Case) -> list[Finding]:
    clear_waiting_latecomers(case)
    by_verdict, idle_roots = defaultdict(list), {}
    late = dict(_late_ranks(case))
    for rank, late_s in late.items():
        verdict = _verdict(case, rank, late_s)
        if verdict in _IDLE_ON_THE_HOST and may_await_request(case, rank):
            idle_roots[rank] = late_s
            continue
        if (len(late) > 1 or case.explained) and _may_wait_unseen(rank, verdict):
            continue
        if verdict and verdict is not Verdict.LATE_UNKNOWN and is_surely_needed(case, rank):
            by_verdict[verdict].append(rank)
    case.explained.update(idle_roots, *by_verdict.values())
    findings = [late_finding(case, verdict, ranks) for verdict, ranks in sorted(by_verdict.items())]
    long_idle = [rank for rank, late_s in idle_roots.items() if late_s >= case.job.hang_after_s]
    return [*findings, idle_root_finding(case, long_idle)] if long_idle else findings


def find_unclear_ranks(case: Case) -> list[Finding]:
    """Name late ranks as suspects, where they may be waiting unseen, or others may not be waiting for them."""
    verdicts = {rank: verdict for rank, late_s in _late_ranks(case) if (verdict := _verdict(case, rank, late_s))}
    case.explained.update(verdicts)
    # A rank that is seen working may be all that the others are waiting for.
    if busy := [rank for rank in verdicts if verdicts[rank] is Verdict.BUSY]:
        return [late_finding(case, Verdict.BUSY, busy, sure=False)]
    found = set(verdicts.values())
    verdict = Verdict.LATE_UNKNOWN if Verdict.LATE_UNKNOWN in found else min(found, default=None)
    return [late_finding(case, verdict, list(verdicts), sure=False)] if verdict else []


def _late_ranks(case: Case) -> Iterator[tuple[Rank, float]]:
    """Yield each live rank that is awaited and waits for nobody, with how long it has kept others waiting."""
    # A failed operation counts however short its wait was, unless a dead rank already explains the failure.
    failures_count = not any(rank.dead for rank in case.explained)
    graph, ranks = case.graph, case.job.rank_table
    waited_s, quiet_s = graph.longest_wait_for(), graph.by_rank(ranks.quiet_s, np.inf)
    failed = graph.ranks_missing_from(graph.waits.failures > 0) & failures_count
    ends = (waited_s >= 0) & ~graph.holders & ~graph.by_rank(ranks.dead, False)
    # A rank that still makes calls is late only after --hang-after.
    resting = graph.by_rank(ranks.is_quiet, True) & (quiet_s >= case.ask_after_s)
    ends &= failed | (waited_s >= np.where(resting | case.silent, case.ask_after_s, case.job.hang_after_s))
    for row in np.flatnonzero(ends).tolist():
        if (rank := graph.ranks[row]) in case.explained:
            continue
        if row >= len(ranks) and waited_s[row] >= case.ask_after_s:
            case.requests.search.add(rank.number)
        late_s = rank.quiet_s if failed[row] else waited_s.item(row)
        if late_s >= case.ask_after_s and (not rank.silent(case.now) or _is_known_to_be_missing(case, rank)):
            yield rank, late_s


def _verdict(case: Case, rank: Rank, late_s: float) -> Verdict | None:
    """Return why a rank is late, or None if it is too early to say."""
    due = late_s >= case.stall_limit_s
    if rank.silent(case.now):
        # No process was found for it. It may be a child that another rank has only just spawned.
        waiting = case.graph.wait(case.graph.lacking(rank).item(0)).holders
        parents = [case.is_working(other, late_s) for other in waiting[:_PARENTS_EXAMINED]]
        return None if not due else Verdict.BUSY if any(parents) else None if None in parents else Verdict.NEVER_JOINED
    if rank.liveness is Liveness.ALIVE and not has_left(case, rank) and case.is_on_plan(rank, late_s):
        return None
    if not rank.is_quiet or rank.quiet_s < case.ask_after_s:
        return Verdict.BUSY if late_s >= case.job.hang_after_s else None  # it still makes calls
    working = case.is_working(rank, min(late_s, rank.quiet_s))
    if has_left(case, rank) and rank.quiet_s >= EXIT_TAKES_S:
        return Verdict.STALLED
    if not due or (rank.quiet_s < case.stall_limit_s and not working):
        return None
    if rank.liveness is Liveness.STOPPED:
        return Verdict.FROZEN
    return _verdict_if_quiet(case, rank, late_s, working)


def _verdict_if_quiet(case: Case, rank: Rank, late_s: float, working: bool | None) -> Verdict | None:
    """Return the verdict on a late rank that is alive and not frozen, but has made no call for too long."""
    members = rank.members.values()
    unsure = case.bypassing or rank.incomplete or any(map(_hides_operations, members))
    if rank.unstarted and not (unsure or any(member.followed for member in members)):
        # No running operation blocks its GPU, or it would wait for a peer. But a collective that NCCL hides might.
        hidden = unseen_calls(case.job, np.array([member.row for member in members], int)).any()
        return Verdict.LATE_UNKNOWN if hidden else Verdict.DEVICE_STALLED
    if working is not False:
        return Verdict.BUSY if working else None
    if (use := case.gpu_use(rank, late_s)) is None:
        return None
    on_host = Verdict.NEVER_JOINED if case.graph.waits.joining[case.graph.lacking(rank)].any() else Verdict.STALLED
    if use is GpuUse.IDLE and not rank.incomplete:
        return on_host
    if unsure or rank.unconfirmed or rank.unstarted:
        return Verdict.LATE_UNKNOWN
    if any(operation.collective for operation in rank.running):
        # Its last operation looks unfinished, and may really be so if a link is slow or dead.
        if not case.is_still([rank], late_s):
            return None
        if rank.answers_requests and not (rank.survey and rank.survey.endpoints is not None):
            return Verdict.LATE_UNKNOWN
    return Verdict.DEVICE_STALLED if use is GpuUse.BUSY and not rank.running else on_host


def _hides_operations(member: Member) -> bool:
    """Return whether a member's GPU may be in an operation that the probe does not report as running."""
    if Condition.CAPTURED in member.condition and Condition.REPLAYS_TIMED not in member.condition:
        return True
    if Condition.CALLS_ONLY in member.condition:  # any later operation that was seen to end was not on the GPU
        return bool(member.unseen) and not member.closed
    # NCCL has not reported a kernel. From 2.31 it leaves out most symmetric kernels of a group.
    return any(one.collective and not one.started and one.sequence < member.completed for one in member.pending)


def has_left(case: Case, rank: Rank) -> bool:
    """Return whether a rank closed a communicator, and an operation that it never entered then failed on the others."""
    lacking = case.graph.lacking(rank)
    failed = case.graph.waits.communicator[lacking[case.graph.waits.failures[lacking] > 0]].tolist()
    closed = (member for member in rank.members.values() if member.closed)
    return bool(failed) and not rank.failed and any(member.communicator.row in failed for member in closed)


def _may_wait_unseen(rank: Rank, verdict: Verdict | None) -> bool:
    """Return whether a rank would look the same if it waited for another: in a library's own kernel, or to connect."""
    if verdict is Verdict.DEVICE_STALLED:
        return not rank.unstarted
    return verdict is Verdict.STALLED and rank.connects_unseen


def is_surely_needed(case: Case, rank: Rank) -> bool:
    """Return whether some operation waits for this particular rank, and not for any one of several candidates."""
    lacking, waits = case.graph.lacking(rank), case.graph.waits
    return bool((~waits.guessed[lacking] | (waits.lacking[lacking] == 1)).any())


def _is_known_to_be_missing(case: Case, rank: Rank) -> bool:
    """Return whether a rank has no ring, although it belongs on a host whose agent would have seen one."""
    job = case.job
    if rank.number in job.ranks or rank.number in job.unwatched:
        return False
    per_node = job.local_world_size or job.one_host * (job.world_size or 0)
    if not per_node or (job.world_size or 0) % per_node:
        return False
    first = rank.number - rank.number % per_node
    neighbours = (job.ranks.get(number) for number in range(first, first + per_node))
    return any(neighbour and not neighbour.silent(case.now) for neighbour in neighbours)


def late_finding(case: Case, verdict: Verdict, ranks: list[Rank], *, sure: bool = True) -> Finding:
    ranks = sorted(ranks, key=lambda rank: rank.number)
    scene = Scene.around(case, ranks)
    awaited = set(scene.wait.absent + scene.wait.halted) if scene.wait else set()
    here = [rank for rank in ranks if rank in awaited] or ranks
    verb = "finished" if scene.wait and here[0] in scene.wait.halted else "entered"
    summary = f"{located(here)} {have(here)} not {verb} {scene.title}; {scene.victims}."
    if elsewhere := set(ranks) - set(here):
        summary += f" {located(elsewhere)} {have(elsewhere)} blocked other operations."
    summary += late_tasks(ranks) if verdict is Verdict.BUSY else ""
    severity = late_severity(case, scene, verdict)
    states = {rank: late_state(case, rank, verdict, left=has_left(case, rank)) for rank in ranks[:MAX_EVIDENCE_LINES]}
    return scene.finding(
        verdict,
        sure=sure,
        severity=severity,
        remedy=Remedy.NONE if severity is Severity.INFO else Remedy.INVESTIGATE,
        hung=verdict is not Verdict.BUSY and scene.waited_s >= case.stall_limit_s,
        summary=summary,
        evidence=(
            *(f"{listed([rank]).capitalize()} {state}." for rank, state in states.items()),
            *late_doubts(ranks[0], verdict, severity),
            *scene.who_waits,
        ),
        path=scene.path(
            f"{WAITING_FOR} {(('' if sure else 'one or more of ') + listed(ranks)).capitalize()}.",
            f"What state is {listed(ranks[:1])} in? It {states[ranks[0]]}.",
        ),
        action=late_action(case, ranks[0], verdict),
    )


def late_severity(case: Case, scene: Scene, verdict: Verdict) -> Severity:
    """Rate a wait for late ranks. It is critical only once they have shown no work for --hang-after."""
    if verdict is Verdict.BUSY:
        brief = scene.waited_s < case.job.hang_after_s
        return (
            Severity.INFO if brief or all(may_await_request(case, rank) for rank in scene.named) else Severity.WARNING
        )
    stalled_s = max(idle_s(rank) if rank.received_at >= 0 else scene.waited_s for rank in scene.named)
    if case.timed_out or case.graph.waits.failures[case.graph.waits_lacking(case.among(scene.named))].any():
        return Severity.CRITICAL
    return scene.severity if stalled_s >= case.job.hang_after_s else Severity.WARNING
