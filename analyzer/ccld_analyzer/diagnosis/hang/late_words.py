"""Says what a late rank is doing, and what to do about it."""

from ...schema.verdicts import Verdict
from ...state.answers import GpuUse
from ...state.ranks import Rank
from ..wording import host_names, listed, stack_command
from .case import Case

# What can be said of a late rank from its calls alone, when the evidence does not show its process.
_STATES_BY_CALLS = {
    Verdict.STALLED: "shows no unfinished operation, and has not made the call that others wait in",
    Verdict.DEVICE_STALLED: "has submitted operations, but its GPU has run fewer of them than its peers' GPUs",
}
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
        case Verdict.BUSY if found and found.work:
            return f"{quiet}, but {found.work}"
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
    elif found and found.watched_s and not (found.obstacle or case.timed_out):
        quiet += "; it shows no I/O or other work"
    return f"waits for no other rank and {quiet}{'; its GPU is idle' * (case.gpu_use(rank, 0) is GpuUse.IDLE)}"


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
    return {
        Verdict.BUSY: "Nothing, if that work is expected. A checkpoint can be sharded, or written in the background.",
        Verdict.FROZEN: f"Resume it with {resume} on {host}, or thaw its cgroup. Then find what stopped it.",
        Verdict.STALLED: f"{look} to see where it is stuck. The waiting ranks are not at fault.",
        Verdict.NEVER_JOINED: f"{look} to see what keeps it from joining. The waiting ranks are not at fault.",
        Verdict.DEVICE_STALLED: f"Look for a kernel that does not return: run `nvidia-smi` and `dmesg` on {host}.",
        Verdict.LATE_UNKNOWN: "Drain nothing yet. Compare the suspects' stacks: a victim is waiting for its GPU.",
    }[verdict]
