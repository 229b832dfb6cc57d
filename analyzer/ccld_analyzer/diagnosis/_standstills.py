"""Operations that stand still although no rank is missing from them."""

from collections import defaultdict
from collections.abc import Iterator

from ..schema.verdicts import Remedy, Severity, Verdict
from ..state.ranks import Member, Rank
from ._case import Case
from ._dead_links import lacking_nobody, port_notes, routes
from ._stalled_gpus import may_all_be_computing
from ._wait import Wait
from .finding import Finding, numbers
from .wording import MAX_EVIDENCE_LINES, listed, located


def find_stuck_operations(case: Case) -> list[Finding]:
    """Every member has entered, and nothing moves."""
    graph, ranks = case.graph, case.job.rank_table
    restless = graph.by_rank((ranks.quiet_s < case.patience_s) & ~ranks.dead, False)
    stuck = case.overdue & (graph.waits.lacking == 0) & ~graph.waits_holding(restless)
    whole = [wait for wait in graph.select(stuck & lacking_nobody(case)) if case.is_still(wait.holders, wait.waited_s)]
    whole = [wait for wait in whole if wait.waited_s >= case.job.hang_after_s or not may_all_be_computing(wait)]
    if whole := [wait for wait in whole if not _has_a_member_on_the_move(case, wait)]:
        case.explained.update(rank for wait in whole for rank in wait.holders)
        return [_stuck_operation(case, whole)]
    # Connecting a large job takes minutes, and shows no progress.
    if joins := graph.select(stuck & graph.waits.joining & (graph.waits.waited_s >= case.job.hang_after_s)):
        case.explained.update(rank for wait in joins for rank in wait.holders)
        return [_stuck_join(case, joins)]
    return []


def _has_a_member_on_the_move(case: Case, wait: Wait) -> bool:
    """One that is still in the operation, and not at rest, may be about to say more."""
    assert wait.communicator is not None and wait.operation is not None
    members = wait.communicator.members.values()
    if wait.collective:
        return any(member.completed < wait.operation.sequence and not member.rank.resting for member in members)
    return any(not member.rank.resting for member in members if member.local_rank == wait.operation.peer)


def _stuck_operation(case: Case, waits: list[Wait]) -> Finding:
    scene = case.scene([], waits)
    assert scene.wait is not None and scene.wait.communicator is not None
    communicator = scene.wait.communicator
    holders = set(scene.wait.holders)
    inside = [member for member in communicator.members.values() if member.rank in holders]
    states = list(_wait_states(inside))
    evidence = (*states, *list(port_notes(scene.wait.holders))[:MAX_EVIDENCE_LINES], *scene.holders)
    ends = "Where do the waits end? In an operation that lacks no rank."
    if not scene.wait.collective and not communicator.gpu_clock:
        return Finding(
            verdict=Verdict.INSUFFICIENT_EVIDENCE,
            severity=Severity.WARNING,
            remedy=Remedy.INVESTIGATE,
            summary=f"Both ends have entered {scene.title}, and it has not moved for {scene.waited_s:.0f} s.",
            path=scene.path(ends, "Is data stuck between ranks? No."),
            action="Check that the send and the receive have the same tag.",
            **scene.fields(evidence=evidence),
        )
    if any(member.followed for member in inside):
        evidence += ("ccld sees no kernel start there, so a compute kernel that never returns may look the same.",)
    elif idle := [member.rank for member in inside if _sits_on_its_data(member)]:
        # A GPU may be waiting for a neighbour over NVLink, where there are no counts.
        alone = len(idle) == 1 and all(any(route.sending for route, _ in routes(member)) for member in inside)
        hosts = {rank.host for rank in idle}
        named = idle if alone else [member.rank for member in inside if member.rank.host in hosts]
        return Finding(
            verdict=Verdict.GPU_FAULT,
            severity=scene.severity,
            remedy=Remedy.INVESTIGATE,
            culprits=numbers(named) if alone else (),
            suspects=() if alone else numbers(named),
            summary=f"{located(idle)}: the GPU has stopped inside {scene.title}; {scene.victims}.",
            path=scene.path(ends, f"Does a GPU have its input, and produce nothing? Yes: that of {listed(idle)}."),
            action="NVML reports no fault. Check `dmesg` and `nvidia-smi -q` there, and test the GPU if it recurs.",
            **scene.fields(evidence=evidence, waiting=numbers(set(scene.waiting) - set(named))),
        )
    # An older agent cannot say whether data is moving.
    surveyed = all(member.rank.survey or member.rank.dead for member in inside)
    still = f"nothing has moved for {scene.waited_s:.0f} s" if case.job.coverage.has_timing else "it did not finish"
    return Finding(
        verdict=Verdict.STUCK_OPERATION,
        severity=scene.severity if surveyed else Severity.WARNING,
        remedy=Remedy.INVESTIGATE,
        summary=f"Every member has entered {scene.title}, and {still}.",
        path=scene.path(ends, "Does any counter, link or GPU single out a rank? No."),
        action="Drain nothing yet. Check the switches between these hosts, and `dmesg` on each; then restart the job.",
        **scene.fields(evidence=evidence),
    )


def _sits_on_its_data(member: Member) -> bool:
    """On some channel, all that it waits for has arrived and its peers are ready. Its victims lack one or the other."""
    channels = defaultdict(list)
    for route, steps in routes(member):
        if steps.posted > steps.done:
            ready = steps.moved == steps.done and not steps.peer_wait if route.sending else steps.moved > steps.done
            channels[route.channel].append((route.sending, ready))
    return any({(True, True), (False, True)} == set(open_routes) for open_routes in channels.values())


def _wait_states(members: list[Member]) -> Iterator[str]:
    states: dict[str, set[Rank]] = defaultdict(set)
    for member in members:
        for route, steps in routes(member):
            if not route.sending:
                state = "Has data that its GPU does not take" if steps.moved > steps.done else "Waits for data"
            elif steps.peer_wait:
                state = "Has data for a peer that is not ready"
            else:
                state = "Has sends in flight" if steps.moved > steps.done else "Waits for its GPU to produce"
            if steps.posted > steps.done:
                states[state].add(member.rank)
    return (f"{state}: {listed(ranks)}." for state, ranks in sorted(states.items()))


def _stuck_join(case: Case, waits: list[Wait]) -> Finding:
    scene = case.scene([], waits)
    return Finding(
        verdict=Verdict.INSUFFICIENT_EVIDENCE,
        severity=Severity.WARNING,
        remedy=Remedy.INVESTIGATE,
        summary=f"{scene.victims} in {scene.title}, and no rank is to be seen holding them up.",
        evidence=scene.holders,
        path=scene.path("Where do the waits end? In a connection that lacks no rank."),
        action="Check that the hosts reach each other, on the interface of NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME.",
        **scene.fields(hung=False),
    )
