"""The rule for deadlocks: ranks wait for each other, so the wait-for graph has a cycle."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from ...schema.verdicts import Remedy, Severity, Verdict
from ...state.agreement import Call, agreed_part
from ...state.columns import Column, distinct, marked, run_starts
from ...state.ranks import Communicator, Rank
from ..connectivity import components, shortest_cycle
from ..finding import MAX_SIMILAR, Finding, with_total
from ..wording import MAX_EVIDENCE_LINES, listed, located
from .case import Case
from .late_ranks import late_finding
from .scene import WAITING_FOR, Scene
from .ties import SIDES_SHOWN, Side, Tie, expected_after, recall
from .waits.graph import Graph, Wait

# For each pair of waits, the ranks that are missing from the first because they are in the second.
_Links = dict[tuple[Wait, Wait], set[Rank]]
_STARTS_TRIED = 32


def find_deadlocks(case: Case) -> list[Finding]:
    findings: list[Finding] = []
    graph, table, examined = case.graph, case.job.rank_table, 0
    parts = sorted(_cyclic_parts(graph), key=lambda part: table.number[part[0]].min())
    only_posted = _have_only_posted(graph)
    for inside, edges, all_blocked in parts:
        quiet_s = table.quiet_s[inside].min().item()
        if quiet_s < case.ask_after_s or table.dead[inside].any():
            continue
        if not case.explained.isdisjoint(ranks := graph.ranks_at(inside)):
            continue
        # A rank is not blocked by an operation that it posted and never waited for. If no rank has waited, they have
        # only paused together, and their calls may be in any order.
        posted = set(graph.ranks_at(inside[only_posted[inside]]))
        if len(posted) == len(ranks) and quiet_s < case.job.hang_after_s:
            continue
        if (examined := examined + 1) > MAX_SIMILAR:
            case.explained.update(ranks if findings else ())
            continue
        links = _links(graph, edges)
        culprits, cycle = _vote(links)
        on_cycle = _ranks_on(cycle, links)
        named = culprits or on_cycle
        tie = None if culprits else _patterns(case, links, cycle, case.now - max(quiet_s - case.ask_after_s, 0))
        # Another thread may be in the operation while this one writes a checkpoint.
        working = {rank: case.is_working(rank, quiet_s) for rank in on_cycle}
        if quiet_s < case.stall_limit_s or (None in working.values() and not any(working.values())):
            continue
        free = list(named & posted) if len(posted) < len(ranks) else []
        if busy := [rank for rank in working if working[rank]]:
            findings.append(late_finding(case, Verdict.BUSY, busy))
        elif free and (len(free) == len(culprits) or (not culprits and len(free) < len(named))):
            findings.append(late_finding(case, Verdict.STALLED, free, sure=bool(culprits)))
        else:
            findings.append(_finding(case, named, links, cycle, tie, all_blocked=all_blocked))
        case.explained.update(ranks)
    return with_total(findings, len(findings) + max(examined - MAX_SIMILAR, 0))


def _cyclic_parts(graph: Graph) -> Iterator[tuple[Column, Column, bool]]:
    """Yield each cyclic part of the wait-for graph: its ranks, its edges, and whether all are known to be blocked.

    Unless all are, a part is skipped if it also waits for a rank outside it, since that rank is the cause.
    """
    if not graph.holders[graph.lacked.rank].any():
        return
    (starts, ends), nodes = graph.edges, len(graph.ranks) + len(graph.waits)
    parts = components(nodes, starts, ends, strong=True)
    within = parts[starts] == parts[ends]
    if not within.any():
        return
    sure = np.flatnonzero(within & _are_sure(graph))
    cores = components(nodes, starts[sure], ends[sure], strong=True)
    sure = sure[cores[starts[sure]] == cores[ends[sure]]]
    skipped = marked(parts[starts[~within]], nodes) | marked(parts[starts[sure]], nodes)
    unsure = np.flatnonzero(within & ~skipped[parts[starts]])
    for edges, labels, all_blocked in ((sure, cores, True), (unsure, parts, False)):
        edges = edges[labels[starts[edges]].argsort(kind="stable")]
        for own in np.split(edges, np.flatnonzero(run_starts(labels[starts[edges]])))[1:]:
            yield distinct(starts[own[own < len(graph.held.rank)]]), own, all_blocked


def _are_sure(graph: Graph) -> Column:
    """Return a mask of the wait-for graph's edges that are proven: the rank or operation cannot go on by itself."""
    # A GPU's operation blocks only what was submitted behind it. It does not keep the host from making other calls.
    on_gpu = graph.ranks_in(_waits_on_gpu(graph))
    lacked = graph.lacked
    return np.append(graph.held.blocked, ~graph.waits.guessed[lacked.wait] & (lacked.queued | ~on_gpu[lacked.rank]))


def _have_only_posted(graph: Graph) -> Column:
    """Return a mask of the ranks whose only open operations were posted on the CPU, and never waited for."""
    posted = (graph.waits.certain & ~_waits_on_gpu(graph))[graph.held.wait] & ~graph.held.blocked
    return ~marked(graph.held.rank[~posted], len(graph.ranks))


def _waits_on_gpu(graph: Graph) -> Column:
    return np.asarray(np.append(graph.job.communicator_table.gpu_clock, False)[graph.waits.communicator])


def _links(graph: Graph, edges: Column) -> _Links:
    held, lacked = edges[edges < len(graph.held.rank)], edges[edges >= len(graph.held.rank)] - len(graph.held.rank)
    holding: dict[int, list[Wait]] = defaultdict(list)
    for rank, wait in zip(graph.held.rank[held].tolist(), graph.select(graph.held.wait[held]), strict=True):
        holding[rank].append(wait)
    links: _Links = defaultdict(set)
    for rank, lacking in zip(graph.lacked.rank[lacked].tolist(), graph.select(graph.lacked.wait[lacked]), strict=True):
        for wait in holding[rank]:
            links[lacking, wait].add(graph.ranks[rank])
    return dict(sorted(links.items(), key=lambda item: (item[0][0].anchor, item[0][1].anchor)))


def _ranks_on(cycle: list[tuple[Wait, Wait]], links: _Links) -> set[Rank]:
    return {rank for link in cycle for rank in links[link]}


def _vote(links: _Links) -> tuple[set[Rank], list[tuple[Wait, Wait]]]:
    """Return the minority that entered two operations in the opposite order to the majority, if any, and the cycle."""
    pairs = [(one, other) for one, other in links if (other, one) in links and one is not other]
    culprits: set[Rank] = set()
    decided = []
    for one, other in pairs:
        both = len({*one.holders, *one.absent} & {*other.holders, *other.absent})
        if 2 * len(set(one.holders) & set(other.absent)) > both + min(one.unknown, other.unknown):
            culprits |= links[one, other]
            decided += [(one, other), (other, one)]
    if pairs:
        return culprits, decided or pairs
    # No two operations wait for each other directly. The shortest cycle gives the fewest suspects.
    cycle = shortest_cycle(list(links), list(links)[:: len(links) // _STARTS_TRIED + 1])
    return set(), list(zip(cycle, [*cycle[1:], cycle[0]], strict=True))


def _patterns(case: Case, links: _Links, cycle: list[tuple[Wait, Wait]], since: float) -> Tie:
    """Return which sides of a cycle make their calls in the same order as in their earlier steps."""
    shared = {wait.communicator for link in cycle for wait in link}
    sides = {frozenset(links[link]): link[1] for link in cycle}
    return Tie(
        Side(ranks, _keeps_order(case, min(ranks, key=lambda rank: rank.number), held, shared, since))
        if len(sides) <= SIDES_SHOWN
        else Side(ranks, None)
        for ranks, held in sides.items()
    )


def _keeps_order(case: Case, rank: Rank, held: Wait, shared: set[Communicator | None], since: float) -> bool | None:
    """Return whether a rank's earlier calls on the `shared` communicators lead to the one that it is in, if known."""
    members = [member for member in rank.members.values() if member.communicator in shared]
    pasts = [(member.communicator, recall(case, member, member.calls, since) or []) for member in members]
    calls = sorted(((one, shared) for shared, past in pasts for one in past), key=lambda call: call[0].order)
    if held.operation is None or not all(past for _, past in pasts) or not all(one.order for one, _ in calls):
        return None
    # Each communicator's record reaches back to another time.
    begins = max((past[0].order for _, past in pasts if past[0].number > 1), default=0)
    made = [(communicator, _kind_of(one.made)) for one, communicator in calls if one.order >= begins]
    own = held.communicator, _kind_of(agreed_part(held.operation))
    if held.collective:
        numbers: list[tuple[Communicator | None, int]] = [
            (communicator, one.number) for one, communicator in calls if one.order >= begins
        ]
        if (held.communicator, held.operation.call) not in numbers:
            return None
        place = numbers.index((held.communicator, held.operation.call))
        made, own = made[:place], made[place]
    elif all(one.number for one, _ in calls) or (held.communicator and held.communicator.gpu_clock):
        return None  # its sends and receives are not on record
    expected = expected_after(made)
    return own in expected if expected else None


def _kind_of(call: Call) -> tuple[str, int]:
    return call.function, call.root


def _finding(
    case: Case, named: set[Rank], links: _Links, cycle: list[tuple[Wait, Wait]], tie: Tie | None, *, all_blocked: bool
) -> Finding:
    scene, sure = Scene.around(case, named, [wait for wait, _ in cycle]), tie is None
    if sure:
        skipped, taken = next(link for link in cycle if links[link] <= named)
        summary = (
            f"{located(named)} entered {taken.title} before {skipped.title}, and {listed(links[taken, skipped])} "
            f"the other way round; {scene.victims}."
        )
    elif not case.job.coverage.has_timing:
        summary = f"{located(named)} were left waiting for each other."
    else:
        summary = f"{located(named)} have waited for each other for {scene.waited_s:.0f} s."
    doubt = "ccld cannot confirm that all of these ranks are blocked. One may have posted its call early, then stalled."
    action = (
        f"Compare the order of the calls on {tie.compared if tie else f'{listed(named)} and on the other ranks'}. "
        "Neighbours that both send, or both receive, need batch_isend_irecv. Other hardware will not help."
    )
    if tie and all_blocked:
        summary += f" {tie.sentence}"
    elif tie:
        summary += f" ccld cannot tell a deadlock from a stall behind a call that was posted early. {tie.sentence}"
        action = f"Drain nothing yet. Compare their stacks, since one of them may have stalled. If none has: {action}"
    lines = (
        f"In {held.title}, and missing from {lacking.title}: {listed(links[lacking, held])}." for lacking, held in cycle
    )
    return scene.finding(
        Verdict.DEADLOCK,
        sure=sure,
        severity=Severity.CRITICAL if all_blocked else scene.severity,
        remedy=Remedy.FIX_CODE if all_blocked or sure else Remedy.INVESTIGATE,
        summary=summary,
        evidence=(*list(lines)[:MAX_EVIDENCE_LINES], *([] if all_blocked else [doubt])),
        path=scene.path(
            f"{WAITING_FOR} Itself: {listed(_ranks_on(cycle, links))} wait for each other in a cycle.",
            f"Do most of them make their calls in the same order? {f'Yes: all but {listed(named)}' if sure else 'No'}.",
        ),
        action=action,
        **(tie.fields(voted=False) if tie else {}),
    )
