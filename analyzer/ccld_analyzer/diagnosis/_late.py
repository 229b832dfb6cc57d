"""Live ranks at the ends of the waits: others need them, and they wait for nobody."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from ..schema.verdicts import Remedy, Severity, Verdict
from ..state.answers import GpuUse
from ..state.columns import marked
from ..state.members import Condition
from ..state.ranks import Liveness, Member, Rank
from ._case import Case, idle_s
from ._holds import unseen_calls
from .finding import Finding, numbers
from .wording import MAX_EVIDENCE_LINES, have, listed, located, stack_command

# A rank that has left a group in which others then failed is on its way out, unless it takes longer than this.
EXIT_TAKES_S = 3.0
_PARENTS_EXAMINED = 2
_STATES_IN_FILES = {
    Verdict.STALLED: "shows no unfinished operation, and has not made the call that others wait in",
    Verdict.DEVICE_STALLED: "has submitted operations, but its GPU has not got as far with them as its peers' have",
    Verdict.LATE_UNKNOWN: "has not made the call that others wait in, "
    "but may be waiting in one that the files do not show",
}


def find_late_ranks(case: Case) -> list[Finding]:
    by_cause = defaultdict(list)
    for rank, late_s in _ends(case):
        if (cause := _cause(case, rank, late_s)) and _is_surely_needed(case, rank):
            by_cause[cause].append(rank)
    case.explained.update(rank for cause, ranks in by_cause.items() if cause != Verdict.LATE_UNKNOWN for rank in ranks)
    return [late(case, cause, ranks) for cause, ranks in sorted(by_cause.items()) if cause != Verdict.LATE_UNKNOWN]


def find_unclear_ranks(case: Case) -> list[Finding]:
    causes = {rank: cause for rank, late_s in _ends(case) if (cause := _cause(case, rank, late_s))}
    if not causes:
        return []
    case.explained.update(causes)
    # One that is seen working may be all that the others are waiting for.
    cause = next(
        (cause for cause in (Verdict.BUSY, Verdict.LATE_UNKNOWN) if cause in causes.values()), min(causes.values())
    )
    ranks = [rank for rank in causes if cause != Verdict.BUSY or causes[rank] == cause]
    return [late(case, cause, ranks, convicted=False)]


def _ends(case: Case) -> Iterator[tuple[Rank, float]]:
    """Each with how long it has kept others waiting."""
    # An operation that failed will never have waited long. But only where nobody has died is the late rank its cause.
    failures_count = not any(rank.dead for rank in case.explained)
    graph, ranks = case.graph, case.job.rank_table
    waited_s, quiet_s = graph.longest_wait_for(), graph.by_rank(ranks.quiet_s, np.inf)
    failed = marked(graph.lacked.rank[graph.waits.failures[graph.lacked.wait] > 0], len(waited_s)) & failures_count
    ends = (waited_s >= 0) & ~graph.holders & ~graph.by_rank(ranks.dead, False)
    # One that is on its way is late only after `hang_after`.
    resting = graph.by_rank(ranks.resting, True) & (quiet_s >= case.ask_after_s)
    ends &= failed | (waited_s >= np.where(resting | case.silent, case.ask_after_s, case.job.hang_after_s))
    for row in np.flatnonzero(ends).tolist():
        if (rank := graph.ranks[row]) in case.explained:
            continue
        if row >= len(ranks) and waited_s[row] >= case.ask_after_s:
            case.requests.search.add(rank.number)
        late_s = rank.quiet_s if failed[row] else waited_s.item(row)
        if late_s >= case.ask_after_s and (not rank.silent(case.now) or _is_known_to_be_missing(case, rank)):
            yield rank, late_s


def _cause(case: Case, rank: Rank, late_s: float) -> Verdict | None:
    due = late_s >= case.patience_s
    if rank.silent(case.now):
        # No process was found for it. It may be a child that another rank has only just spawned.
        parents = [
            case.is_working(other, late_s)
            for other in case.graph.wait(case.graph.lacking(rank).item(0)).holders[:_PARENTS_EXAMINED]
        ]
        return None if not due else Verdict.BUSY if any(parents) else None if None in parents else Verdict.NEVER_JOINED
    if rank.liveness is Liveness.ALIVE and not has_left(case, rank) and case.is_on_plan(rank, late_s):
        return None
    if not rank.resting or rank.quiet_s < case.ask_after_s:
        return Verdict.BUSY if late_s >= case.job.hang_after_s else None  # it is on its way
    working = case.is_working(rank, min(late_s, rank.quiet_s))
    if has_left(case, rank) and rank.quiet_s >= EXIT_TAKES_S:
        return Verdict.STALLED
    if not due or (rank.quiet_s < case.patience_s and not working):
        return None
    if rank.liveness is Liveness.STOPPED:
        return Verdict.FROZEN
    return _cause_by_state(case, rank, late_s, working)


def _cause_by_state(case: Case, rank: Rank, late_s: float, working: bool | None) -> Verdict | None:
    """For a rank that lives, runs, and has rested for too long."""
    members = rank.members.values()
    unsure = case.bypassing or rank.incomplete or any(map(_hides_operations, members))
    if rank.unstarted and not (unsure or any(member.followed for member in members)):
        # Nothing that runs holds it, or it would wait for somebody. But a collective that NCCL hides might.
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
        # Its last operation looks unfinished, which on a slow or dead link it would be.
        if not case.is_still([rank], late_s):
            return None
        if rank.answers_requests and not (rank.survey and rank.survey.endpoints is not None):
            return Verdict.LATE_UNKNOWN
    return Verdict.DEVICE_STALLED if use is GpuUse.BUSY and not rank.running else on_host


def _hides_operations(member: Member) -> bool:
    if Condition.CAPTURED in member.condition and Condition.REPLAYS_TIMED not in member.condition:
        return True
    if Condition.CALLS_ONLY in member.condition:  # whatever has been seen to finish since was not on the GPU
        return bool(member.unseen) and not member.closed
    # NCCL has left a kernel unreported, as from 2.31 it does most symmetric ones of a group.
    return any(one.collective and not one.started and one.sequence < member.completed for one in member.pending)


def has_left(case: Case, rank: Rank) -> bool:
    """It closed a communicator, and the operation that it never entered failed on the others."""
    lacking = case.graph.lacking(rank)
    failed = case.graph.waits.communicator[lacking[case.graph.waits.failures[lacking] > 0]].tolist()
    closed = (member for member in rank.members.values() if member.closed)
    return bool(failed) and not rank.failed and any(member.communicator.row in failed for member in closed)


def _is_surely_needed(case: Case, rank: Rank) -> bool:
    lacking, waits = case.graph.lacking(rank), case.graph.waits
    return bool((~waits.guessed[lacking] | (waits.lacking[lacking] == 1)).any())


def _is_known_to_be_missing(case: Case, rank: Rank) -> bool:
    """It has no ring, though it belongs on a node whose agent would have seen one."""
    job = case.job
    if rank.number in job.ranks:
        return False
    per_node = job.local_world_size or job.one_host * (job.world_size or 0)
    if not per_node or (job.world_size or 0) % per_node:
        return False
    first = rank.number - rank.number % per_node
    neighbours = (job.ranks.get(number) for number in range(first, first + per_node))
    return any(neighbour and not neighbour.silent(case.now) for neighbour in neighbours)


def late(case: Case, cause: Verdict, ranks: list[Rank], *, convicted: bool = True) -> Finding:
    ranks = sorted(ranks, key=lambda rank: rank.number)
    scene = case.scene(ranks)
    lacked = set(scene.wait.absent + scene.wait.halted) if scene.wait else set()
    here = [rank for rank in ranks if rank in lacked] or ranks
    elsewhere = sorted(set(ranks) - set(here), key=lambda rank: rank.number)
    verb = "finished" if scene.wait and here[0] in scene.wait.halted else "entered"
    summary = f"{located(here)} {have(here)} not {verb} {scene.title}; {scene.victims}."
    if elsewhere:
        summary += f" {located(elsewhere)} {have(elsewhere)} held up other operations."
    fields = scene.fields()
    if cause == Verdict.BUSY:
        severity, fields["hung"] = Severity.WARNING if scene.waited_s >= case.job.hang_after_s else Severity.INFO, False
    else:
        stalled_s = min(
            scene.waited_s, max(idle_s(rank) if rank.received_at >= 0 else scene.waited_s for rank in ranks)
        )
        broken = case.graph.waits.failures[case.graph.waits_lacking(case.among(ranks))].any()
        severity = (
            Severity.CRITICAL if broken or case.timed_out or stalled_s >= case.job.hang_after_s else Severity.WARNING
        )
    return Finding(
        verdict=cause,
        severity=severity,
        remedy=Remedy.NONE if severity == Severity.INFO else Remedy.INVESTIGATE,
        culprits=numbers(ranks) if convicted else (),
        suspects=() if convicted else numbers(ranks),
        summary=summary,
        evidence=(
            *(f"Rank {rank.number} {_state(case, rank, cause)}." for rank in ranks[:MAX_EVIDENCE_LINES]),
            *scene.holders,
        ),
        path=scene.path(
            f"Where do the waits end? At {'' if convicted else 'one or more of '}{listed(ranks)}.",
            f"What state is rank {ranks[0].number} in? It {_state(case, ranks[0], cause)}.",
        ),
        action=(_action if case.job.coverage.has_process_state else _action_afterwards)(ranks[0], cause),
        **fields,
    )


def _state(case: Case, rank: Rank, cause: Verdict) -> str:
    if not case.job.coverage.has_process_state:
        return _STATES_IN_FILES.get(cause, _STATES_IN_FILES[Verdict.LATE_UNKNOWN])
    found = rank.examination
    joined = rank.number in case.job.ranks
    quiet = f"has made no call for {rank.quiet_s:.0f} s" if joined else "has not called init_process_group"
    if cause == Verdict.BUSY and found and found.work:
        return f"{quiet}, but {found.work}"
    if cause == Verdict.BUSY:
        return "is making other calls" if joined else f"{quiet}, but processes of the job are still starting"
    if cause == Verdict.FROZEN:
        return "is stopped by a signal, a debugger or its cgroup's freezer"
    use = case.gpu_use(rank, 0)
    if cause == Verdict.DEVICE_STALLED and not rank.unstarted:
        return f"{quiet}, and its GPU is busy with a kernel that is not NCCL's"
    if cause == Verdict.DEVICE_STALLED:
        return f"has submitted operations, but its GPU has started none for {rank.quiet_s:.0f} s"
    if cause == Verdict.LATE_UNKNOWN and case.bypassing:
        return f"has not moved for {rank.quiet_s:.0f} s, but may be waiting for others in a kernel that is not NCCL's"
    if cause == Verdict.LATE_UNKNOWN:
        return f"has not moved for {rank.quiet_s:.0f} s, but may be waiting in an operation that ccld cannot see"
    if rank.pid is None and not joined:
        return f"{quiet}, and no process was found for it"
    if rank.dead:
        return "was alive and making no call when the others gave up, and was then ended"
    if has_left(case, rank):
        why = f"raised {rank.exception}, " if rank.exception else ""
        return f"{why}closed the group while the others still used it, and is stuck on its way out"
    if rank.exception:
        return f"raised {rank.exception}, and has been stuck in its clean-up for {rank.quiet_s:.0f} s"
    idle = ""
    if found and found.in_kernel:
        idle = "; it is in uninterruptible sleep, as on a hung file system"
    elif found and found.watched_s and not (found.obstacle or case.timed_out):
        idle = "; it shows no I/O or other work"
    return f"waits for nobody and {quiet}{idle}{'; its GPU is idle' * (use is GpuUse.IDLE)}"


def _action_afterwards(rank: Rank, cause: Verdict) -> str:
    host = rank.host or f"rank {rank.number}'s host"
    if cause == Verdict.DEVICE_STALLED:
        return f"Look for a CUDA error in rank {rank.number}'s output, and for an Xid in `dmesg` on {host}."
    return (
        f"Read the end of rank {rank.number}'s output for what it did after its last call. If it is still running, "
        f"try {stack_command([rank])}. The waiting ranks are not at fault."
    )


def _action(rank: Rank, cause: Verdict) -> str:
    host = rank.host or "its host"
    look = "Read its stack" if rank.examination and rank.examination.stack else f"Try {stack_command([rank])}"
    if rank.pid is None and cause == Verdict.NEVER_JOINED:
        return f"Look in the launcher's log for why rank {rank.number} is slow to start, or has died."
    return {
        Verdict.BUSY: "Nothing, if that work is expected. A checkpoint can be sharded, or written in the background.",
        Verdict.FROZEN: f"Resume it with `kill -CONT {rank.pid or 'PID'}` on {host} or thaw its cgroup, "
        "and find the cause.",
        Verdict.STALLED: f"{look} to see where it is stuck. The waiting ranks are not at fault.",
        Verdict.NEVER_JOINED: f"{look} to see what keeps it from joining. The waiting ranks are not at fault.",
        Verdict.DEVICE_STALLED: f"Look for a kernel that does not return: `nvidia-smi` and `dmesg` on {host}.",
        Verdict.LATE_UNKNOWN: "Drain nothing yet. Compare the suspects' stacks: a victim is in a wait for its GPU.",
    }[cause]
