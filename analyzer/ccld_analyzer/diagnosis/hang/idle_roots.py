"""Tells a server's root, which waits for a request before it broadcasts, from a rank that stalls before a broadcast."""

import re

from ...schema.verdicts import Remedy, Severity, Verdict
from ...state.answers import GpuUse
from ...state.ranks import STEPPING_S, Rank
from ..finding import Finding
from ..places import place_of
from ..wording import listed
from .case import Case
from .scene import WAITING_FOR, Scene
from .tasks import task_of
from .waits.gpu_use import lasting_use
from .waits.graph import Wait

# On a GPU the waiting ranks run ahead, so the broadcast is one of several operations that lack the root.
_MAX_WAITS_EXAMINED = 8
_HANDS_OUT = ("broadcast", "scatter")
_ACCEPTS = re.compile(r"(\S+\.)?(accept|serve_forever|handle_request) \(.*/(socket|socketserver|connection)\.py")
_TRAINS = re.compile(
    r"(\S+\.)?_?(train(_(step|loop|model|(one_)?epoch))?|training_(step|loop)|pretrain|fit) \("
    r"|.*/(torch/nn/parallel/distributed|transformers/trainer|trainer/trainer|accelerate/data_loader)\.py"
    r"|.*/(torch/distributed/fsdp|deepspeed/runtime|megatron/training)/"
)


def may_await_request(case: Case, rank: Rank) -> bool:
    """Return whether others wait in a broadcast from this live rank, and nothing shows that the job trains."""
    found, lacking = rank.examination, case.graph.lacking(rank)
    if not case.job.coverage.has_process_state or case.timed_out or case.graph.waits.failures[lacking].any():
        return False
    if rank.dead or rank.exception or (found and found.in_kernel) or lasting_use(rank, case.now) is GpuUse.BUSY:
        return False
    if (wait := _broadcast_from(case, rank)) is None:
        return False
    place, task = place_of(found), task_of(found)
    if place and any(map(_ACCEPTS.match, place.frames)):
        return True  # even if it trains, as a service does that takes each batch as a request
    if not _hands_out_requests(rank, wait):
        return False
    # A job may train first and serve afterwards.
    stepped = (case.job.rank_table.steps > 0) & (case.job.rank_table.stepped_at > rank.moved_at - STEPPING_S)
    if stepped.any() or (task and not task.in_servers):
        return False
    # Before its first step, only the stacks show that a job trains.
    case.requests.examine.update(waiter.number for waiter in wait.holders[:1])
    places = filter(None, (place, *(place_of(waiter.examination) for waiter in wait.holders[:1])))
    return not any(_TRAINS.match(frame) for one in places for frame in one.frames)


def idle_root_finding(case: Case, roots: list[Rank]) -> Finding:
    """Report a long idle time as for any idle server: `info`, with no rank named."""
    scene = Scene.around(case, roots)
    places = ((rank, place_of(rank.examination)) for rank in roots[:1])
    return scene.finding(
        Verdict.ALL_STALLED,
        suspects=(),
        severity=Severity.INFO,
        remedy=Remedy.NONE,
        hung=False,
        summary=f"The job is idle: {scene.victims} in {scene.title} for its root, {listed(roots)}.",
        evidence=(
            *(f"{listed([rank]).capitalize()} is in {place.frame}." for rank, place in places if place),
            "ccld cannot tell a root that waits for a request from one that is stuck, in a job that does not train.",
        ),
        path=scene.path(f"{WAITING_FOR} The root of a broadcast.", "May that root be waiting for a request? Yes."),
        action="Nothing, if this is a server with no requests. Otherwise read the root's stack.",
    )


def _hands_out_requests(rank: Rank, wait: Wait) -> bool:
    """Return whether a root is its group's first rank, as a server's usually is, or has been a root there before."""
    root = next(member for member in rank.members.values() if member.communicator is wait.communicator)
    earlier = (call for call in root.last_calls.values() if call.function in _HANDS_OUT)
    return root.local_rank == 0 or any(call.peer == root.local_rank for call in earlier)


def _broadcast_from(case: Case, rank: Rank) -> Wait | None:
    waits = case.graph.select(case.graph.lacking(rank)[:_MAX_WAITS_EXAMINED])
    for wait in waits:
        if wait.operation and wait.communicator and wait.operation.function in _HANDS_OUT and rank in wait.absent:
            root = wait.communicator.members.get(wait.operation.peer)
            if root and root.rank is rank and wait.operation.call <= root.calls + 1:
                return wait
    return None
