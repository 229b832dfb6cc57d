"""The rule for stalled GPUs: all members submitted an operation, but one GPU is stuck in an earlier kernel.

Where only PyTorch's hook follows a communicator, no kernel is seen to start. NCCL's network steps then show which GPU
could move data and does not.
"""

from collections import defaultdict
from collections.abc import Iterator

from ...schema.verdicts import Verdict
from ...state.answers import Route, Steps
from ...state.ranks import Member, Rank
from ..finding import Finding
from ..wording import host_names, listed, located
from .case import Case
from .dead_links import routes
from .late_ranks import late_severity
from .late_words import LONG_OR_STUCK_KERNEL
from .scene import WAITING_FOR, Scene
from .waits.graph import Wait

# A stalled GPU blocks only a few operations directly. The others wait for a rank that is in one of those.
_MAX_WAITS_EXAMINED = 64


def find_stalled_gpus(case: Case) -> list[Finding]:
    graph, ranks = case.graph, case.job.rank_table
    active = graph.by_rank((ranks.quiet_s < case.stall_limit_s) | ranks.dead, True) | case.among(case.explained)
    stuck = (case.overdue & graph.all_entered & ~graph.waits_holding(active)).nonzero()[0]
    if not len(stuck):
        return []
    # A GPU may be in another of its rank's operations, which waits for a reason of its own.
    elsewhere = graph.waits_lacking(~graph.behind(stuck)) | (graph.waits.unknown > 0)
    culprits: dict[Rank, Wait] = {}
    suspects: dict[Rank, Wait] = {}
    for wait in graph.select(stuck[:_MAX_WAITS_EXAMINED]):
        inside = _members_in(wait)
        if all(member.followed for member in inside) and case.is_still(wait.holders, wait.waited_s):
            named, sure = _in_collective(wait, inside) if wait.collective else (list(_in_transfer(wait, inside)), True)
            for rank in (member.rank for member in named if not elsewhere[graph.holding(member.rank)].any()):
                # An operation whose end is unknown, or a kernel outside NCCL, may be what blocks its GPU.
                alone = sure and not (rank.unconfirmed or rank.incomplete or case.bypassing)
                (culprits if alone else suspects)[rank] = wait
    if not culprits and (case.explained or case.disputed or not suspects):
        return []
    case.explained.update(culprits or suspects)
    return [_finding(case, culprits or suspects, sure=bool(culprits))]


def may_all_be_computing(wait: Wait) -> bool:
    """Return whether all GPUs may still be computing: ccld sees no kernel starts here, and none has moved data."""
    inside = _members_in(wait)
    begun = (_is_under_way(steps) for member in inside for _, steps in routes(member))
    return any(member.followed for member in inside) and not any(begun)


def _members_in(wait: Wait) -> list[Member]:
    """Return the communicator's members that are in a wait, in the order of its holders."""
    by_rank = {member.rank: member for member in wait.communicator.members.values()} if wait.communicator else {}
    return [by_rank[rank] for rank in wait.holders if rank in by_rank]


def _open_routes(member: Member, *, sending: bool) -> list[tuple[Route, Steps]]:
    return [(route, steps) for route, steps in routes(member) if route.sending == sending and steps.posted > steps.done]


def _has_arrived(steps: Steps) -> bool:
    """Return whether a receiver has data that its GPU has not read."""
    return steps.moved > steps.done


def _is_under_way(steps: Steps) -> bool:
    """Return whether a route has data in flight, or data that waits for room at its peer."""
    return bool(steps.moved > steps.done or steps.peer_wait)


def _has_produced(member: Member, peer: int | None = None) -> bool:
    """Return whether data from this member's GPU is on its way to `peer` (or any peer), or waits there unread."""
    for route, steps in routes(member):
        if route.sending and peer in (None, route.peer):
            receiver = member.communicator.members.get(route.peer)
            back = Route(receiver.number, member.local_rank, route.channel, False) if receiver else None
            received = receiver.rank.survey.routes().get(back) if back and receiver and receiver.rank.survey else None
            if _is_under_way(steps) or (received and received.done < steps.moved):
                return True
    return False


def _has_all_input(member: Member) -> bool:
    """Return whether a member has data from all of its peers, on one channel or across channels."""
    by_channel, by_peer = defaultdict(list), defaultdict(list)
    for route, steps in _open_routes(member, sending=False):
        by_channel[route.channel].append(_has_arrived(steps))
        by_peer[route.peer].append(_has_arrived(steps))
    return any(map(all, by_channel.values())) or (bool(by_peer) and all(map(any, by_peer.values())))


def _in_collective(wait: Wait, inside: list[Member]) -> tuple[list[Member], bool]:
    """Return the members of a collective that have received data but send none, and whether one is surely stalled."""
    idle = [member for member in inside if _has_all_input(member) and not _has_produced(member)]
    if not idle:
        return _idle_root(wait, inside), False
    # A GPU may be waiting for a neighbour over NVLink, where there are no counts.
    if len(idle) == 1 and all(_open_routes(member, sending=False) for member in inside):
        return idle, True
    hosts = {member.rank.host for member in idle}
    return [member for member in inside if member.rank.host in hosts], False


def _idle_root(wait: Wait, inside: list[Member]) -> list[Member]:
    """Return the root of a broadcast that has no data yet, with its host's ranks if its data goes through them.

    They are only suspects: a GPU that only receives gives no sign of having begun, so all may still be computing.
    """
    operation = wait.operation
    if not (operation and operation.function == "broadcast") or any(map(_has_produced, inside)):
        return []
    roots = [member for member in inside if member.local_rank == operation.peer]
    beside = [member for root in roots for member in inside if member.rank.host == root.rank.host]
    return next((some for some in (roots, beside) if any(_open_routes(one, sending=True) for one in some)), [])


def _in_transfer(wait: Wait, inside: list[Member]) -> Iterator[Member]:
    """Yield a receiver that does not take the data that has arrived, or a sender that has room and sends nothing."""
    assert wait.communicator is not None and wait.operation is not None
    if not inside or (other := wait.communicator.members.get(wait.operation.peer)) is None:
        return
    sender, receiver = (inside[0], other) if wait.operation.function == "send" else (other, inside[0])
    incoming = [steps for route, steps in _open_routes(receiver, sending=False) if route.peer == sender.local_rank]
    offered = any(route.peer == receiver.local_rank for route, _ in _open_routes(sender, sending=True))
    if receiver in inside and any(map(_has_arrived, incoming)):
        yield receiver
    elif sender in inside and receiver in inside and offered and not _has_produced(sender, receiver.local_rank):
        yield sender


def _finding(case: Case, waits: dict[Rank, Wait], *, sure: bool) -> Finding:
    graph, ranks = case.graph, sorted(waits, key=lambda rank: rank.number)
    scene = Scene.around(case, ranks, {*waits.values(), *graph.select(graph.waits_lacking(case.among(ranks)))})
    several = not sure and len(ranks) > 1
    which, title = "one or more of " * several + listed(ranks), waits[ranks[0]].title
    return scene.finding(
        Verdict.DEVICE_STALLED,
        sure=sure,
        severity=late_severity(case, scene, Verdict.DEVICE_STALLED),
        summary=f"{located(ranks)}: {'a' if several else 'the'} GPU has not begun {title}; {scene.victims}.",
        evidence=(
            f"The GPU of {which} moves no data, though the network is ready and no earlier operation blocks it.",
            LONG_OR_STUCK_KERNEL,
        ),
        path=scene.path(
            f"{WAITING_FOR} An operation that every member has submitted.",
            f"Does a GPU have all that it needs, but move no data? Yes: that of {which}.",
        ),
        action=f"Look for a kernel that does not return: run `nvidia-smi` and `dmesg` on {host_names(ranks)}.",
    )
