"""Says what a late rank is doing, and what to do about it."""

from collections import defaultdict

from ...schema.verdicts import Severity, Verdict
from ...state.answers import GpuUse
from ...state.ranks import Rank
from ..wording import MAX_EVIDENCE_LINES, host_names, listed, stack_command
from .case import Case, may_be_computing
from .tasks import task_of

# What can be said of a late rank from its calls alone, when the evidence does not show its process.
_STATES_BY_CALLS = {
    Verdict.STALLED: "shows no unfinished operation, and has not made the call that others wait in",
    Verdict.DEVICE_STALLED: "has submitted operations, but its GPU has run fewer of them than its peers' GPUs",
}
LONG_OR_STUCK_KERNEL = "ccld cannot tell a kernel that takes this long from one that never returns."
_MAY_WAIT_UNSEEN = "has not made the call that others wait in, but may wait in another that the evidence does not show"


def late_state(case: Case, rank: Rank, verdict: Verdict, *, left: bool) -> str:
    """Describe what a late rank is doing, as the rest of a sentence that starts with the rank.

    `left` says that it closed a group which the others still used.
    """
    if not case.job.coverage.has_process_state:
        return _STATES_BY_CALLS.get(verdict, _MAY_WAIT_UNSEEN)
    found, joined = rank.examination, rank.number in case.job.ranks
    quiet = f"has made no call for {rank.quiet_s:.0f} s" if joined else "has not called init_process_group"
    match verdict:
        case Verdict.BUSY if found and found.latest_sign:
            return f"{quiet}, but {found.latest_sign}"
        case Verdict.BUSY:
            return "is making other calls" if joined else f"{quiet}, but processes of the job are still starting"
        case Verdict.FROZEN:
            return "is stopped by a signal, a debugger or its cgroup's freezer"
        case Verdict.DEVICE_STALLED if rank.unstarted:
            return f"has submitted operations, but its GPU has started none for {rank.quiet_s:.0f} s"
        case Verdict.DEVICE_STALLED:
            return f"{quiet}, and its GPU is busy with a kernel that is not NCCL's"
        case Verdict.LATE_UNKNOWN:
            place = "a kernel that is not NCCL's" if case.bypassing else "an operation that ccld cannot see"
            return f"has made no progress for {rank.quiet_s:.0f} s, but may be waiting for others in {place}"
    if rank.pid is None and not joined:
        return f"{quiet}, and no process was found for it"
    if rank.dead:
        return "was alive but made no call until the others timed out, and was then killed"
    if left:
        why = f"raised {rank.exception}, " if rank.exception else ""
        return f"{why}closed the group while the others still used it, and is stuck while exiting"
    if rank.exception:
        return f"raised {rank.exception}, and has been stuck in its clean-up for {rank.quiet_s:.0f} s"
    if found and found.in_kernel:
        quiet += "; it is in uninterruptible sleep, as on a hung file system"
    elif found and may_be_computing(rank):
        quiet += "; it uses a core, in a CUDA wait or in a computation"
    elif found and found.polls:
        quiet += "; it goes round a short loop, as when it polls, with no I/O or other work"
    elif found and found.watched_s and not (found.obstacle or case.timed_out):
        quiet += "; it shows no I/O or other work"
    return f"waits for no other rank and {quiet}{'; its GPU is idle' * (case.gpu_use(rank, 0) is GpuUse.IDLE)}"


def late_tasks(ranks: list[Rank]) -> str:
    """Return the sentences that a summary ends with to say what busy ranks are working on, each after a space."""
    by_task = defaultdict(list)
    for rank in ranks[:MAX_EVIDENCE_LINES]:
        if task := task_of(rank.examination):
            by_task[task.doing].append(rank)
    if len(ranks) == 1:
        return "".join(f" It is {doing}." for doing in by_task)
    verbs = {doing: "is" if len(there) == 1 else "are" for doing, there in by_task.items()}
    return "".join(f" {listed(by_task[doing]).capitalize()} {verb} {doing}." for doing, verb in verbs.items())


def late_doubts(rank: Rank, verdict: Verdict, severity: Severity) -> list[str]:
    """Return lines of evidence on what else would look the same as this verdict."""
    found = rank.examination
    if verdict is Verdict.DEVICE_STALLED:
        return [LONG_OR_STUCK_KERNEL]
    if verdict is Verdict.BUSY and found and found.computing and found.latest_sign == found.computing:
        return ["ccld cannot tell a computation that will end from one that spins for ever, and stops neither."]
    if verdict is Verdict.BUSY and severity is not Severity.INFO:
        return ["ccld cannot tell work that will end from work that is retried for ever, and stops neither."]
    if verdict is Verdict.STALLED and may_be_computing(rank):
        return ["ccld cannot read its GPU's use, so it cannot tell which of the two, and does not stop the job."]
    if verdict is Verdict.STALLED and found and found.polls:
        return ["ccld cannot tell a short `while` loop that computes in Python from one that polls."]
    if (
        verdict is Verdict.STALLED
        and found
        and found.watched_s
        and not (rank.dead or rank.exception or found.in_kernel)
    ):
        return ["ccld cannot tell a long wait for something outside the job from one that will never end."]
    return []


def late_action(case: Case, rank: Rank, verdict: Verdict) -> str:
    return (_action if case.job.coverage.has_process_state else _action_without_process)(rank, verdict)


def _action_without_process(rank: Rank, verdict: Verdict) -> str:
    output = f"the output of {listed([rank])}"
    if verdict is Verdict.DEVICE_STALLED:
        return f"Look for a CUDA error in {output}, and for an Xid in `dmesg` on {host_names([rank])}."
    return (
        f"Read the end of {output} to see what it did after its last call. If it is still running, "
        f"try {stack_command([rank])}. The waiting ranks are not at fault."
    )


def _action(rank: Rank, verdict: Verdict) -> str:
    host, resume = host_names([rank]), f"`kill -CONT {rank.pid or 'PID'}`"
    look = "Read its stack" if rank.examination and rank.examination.stack else f"Try {stack_command([rank])}"
    if rank.pid is None and verdict is Verdict.NEVER_JOINED:
        return f"Look in the launcher's log for why {listed([rank])} is slow to start, or has died."
    if verdict is Verdict.BUSY:
        return _busy_action(rank, look)
    return {
        Verdict.FROZEN: f"Resume it with {resume} on {host}, or thaw its cgroup. Then find what stopped it.",
        Verdict.STALLED: f"{look} to see where it is stuck. The waiting ranks are not at fault.",
        Verdict.NEVER_JOINED: f"{look} to see what keeps it from joining. The waiting ranks are not at fault.",
        Verdict.DEVICE_STALLED: f"Look for a kernel that does not return: run `nvidia-smi` and `dmesg` on {host}.",
        Verdict.LATE_UNKNOWN: "Drain nothing yet. Compare the suspects' stacks: a victim is waiting for its GPU.",
    }[verdict]


def _busy_action(rank: Rank, look: str) -> str:
    if task := task_of(rank.examination):
        return f"Nothing, if that work is expected. {task.advice}"
    if not (rank.operations or rank.members):
        return "Nothing, if the job is still starting. The other ranks wait until this one has joined."
    return f"Nothing, if that work is expected. Otherwise {look[0].lower()}{look[1:]} to see what it is doing."
