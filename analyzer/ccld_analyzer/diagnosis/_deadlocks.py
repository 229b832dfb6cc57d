"""Ranks that wait for each other."""

from collections import defaultdict
from collections.abc import Iterator

import networkx

from ..state._job import Rank
from ._case import LINES_OF_EVIDENCE, Case
from ._finding import Finding, listed, located, numbers
from ._late import late
from ._wait import Wait

# For two waits, the ranks that the first lacks because they are in the second.
_Links = dict[tuple[Wait, Wait], set[Rank]]
_STARTS_TRIED = 32


def find_deadlocks(case: Case) -> list[Finding]:
    findings = []
    for graph, proven in list(_knots(case)):
        ranks = [node for node in graph if isinstance(node, Rank)]
        quiet_s = min(rank.quiet_s for rank in ranks)
        if quiet_s < case.ask_after_s or any(rank.dead or rank in case.explained for rank in ranks):
            continue
        # A rank that has not waited for what it posted is held by nothing but itself. If that is all of them, they
        # have paused together, as they may in any order.
        posted = {rank for rank in ranks if all(_posted_only(rank, wait) for wait in case.holding(rank))}
        if len(posted) == len(ranks) and quiet_s < case.job.hang_after_s:
            continue
        links = _links(graph)
        culprits, cycle = _vote(links)
        on_cycle = _ranks_on(cycle, links)
        named = culprits or on_cycle
        # Another thread may be in the operation while this one writes a checkpoint.
        working = {rank: case.is_working(rank, quiet_s) for rank in on_cycle}
        if quiet_s < case.patience_s or (None in working.values() and not any(working.values())):
            continue
        free = list(named & posted) if len(posted) < len(ranks) else []
        if busy := [rank for rank in working if working[rank]]:
            findings.append(late(case, "busy", busy))
        elif free and (len(free) == len(culprits) or (not culprits and len(free) < len(named))):
            findings.append(late(case, "stalled", free, convicted=bool(culprits)))
        else:
            findings.append(_finding(case, named, links, cycle, convicted=bool(culprits), proven=proven))
        case.explained.update(ranks)
    return findings


def _knots(case: Case) -> Iterator[tuple[networkx.DiGraph, bool]]:
    """Each knot of waits, and whether every rank in it is known to be blocked.

    One that is not, and from which a wait also leads out, is only the shadow of the fault at that wait's end.
    """
    for nodes in networkx.strongly_connected_components(case.graph):
        if len(nodes) == 1:
            continue
        whole, sure = networkx.DiGraph(), networkx.DiGraph()
        closed = True
        for start, end in case.graph.out_edges(nodes):
            if end in nodes:
                whole.add_edge(start, end)
                if _is_sure(case, start, end):
                    sure.add_edge(start, end)
            closed &= end in nodes
        proven = [part for part in networkx.strongly_connected_components(sure) if len(part) > 1]
        yield from ((sure.subgraph(part), True) for part in proven)
        if closed and not proven:
            yield whole, False


def _is_sure(case: Case, start: Rank | Wait, end: Rank | Wait) -> bool:
    if isinstance(end, Wait):
        return start in end.blocked
    assert isinstance(start, Wait)
    # A GPU's operation blocks only what has been submitted behind it. The host is free to be late for the rest.
    on_gpu = any(wait.communicator and wait.communicator.gpu_clock for wait in case.holding(end))
    return not start.guessed and (end in start.queued or not on_gpu)


def _posted_only(rank: Rank, wait: Wait) -> bool:
    return (
        wait.certain and wait.communicator is not None and not wait.communicator.gpu_clock and rank not in wait.blocked
    )


def _links(graph: networkx.DiGraph) -> _Links:
    links: _Links = defaultdict(set)
    for rank in graph:
        if isinstance(rank, Rank):
            for lacking in graph.predecessors(rank):
                for holding in graph.successors(rank):
                    links[lacking, holding].add(rank)
    return dict(sorted(links.items(), key=lambda item: (item[0][0].anchor, item[0][1].anchor)))


def _ranks_on(cycle: list[tuple[Wait, Wait]], links: _Links) -> set[Rank]:
    return {rank for link in cycle for rank in links[link]}


def _vote(links: _Links) -> tuple[set[Rank], list[tuple[Wait, Wait]]]:
    """The ranks that took two operations in the other order than most that need both, and the cycle."""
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
    # No two ranks disagree by themselves, so the shortest cycle has the fewest suspects.
    graph = networkx.DiGraph(list(links))
    starts = list(links)[:: len(links) // _STARTS_TRIED + 1]
    cycle = min((networkx.shortest_path(graph, second, first) for first, second in starts), key=len)
    return set(), list(zip(cycle, [*cycle[1:], cycle[0]], strict=True))


def _finding(
    case: Case, named: set[Rank], links: _Links, cycle: list[tuple[Wait, Wait]], *, convicted: bool, proven: bool
) -> Finding:
    scene = case.scene(named, [wait for wait, _ in cycle])
    on_cycle = _ranks_on(cycle, links)
    if convicted:
        skipped, taken = next(link for link in cycle if links[link] <= named)
        summary = (
            f"{located(named)} entered {taken.title} before {skipped.title}, and {listed(links[taken, skipped])} "
            f"the other way round; {scene.victims}."
        )
    else:
        summary = f"{located(named)} have waited for each other for {scene.waited_s:.0f} s."
    doubt = "ccld cannot see that every one of them is blocked. One may have posted its operation early, and stalled."
    lines = (
        f"In {held.title}, and missing from {lacking.title}: {listed(links[lacking, held])}." for lacking, held in cycle
    )
    return Finding(
        kind="inconsistent",
        cause="deadlock",
        severity="critical" if proven else scene.severity,
        remedy="fix_code" if proven or convicted else "investigate",
        culprits=numbers(named) if convicted else (),
        suspects=() if convicted else numbers(named),
        summary=summary,
        evidence=(*list(lines)[:LINES_OF_EVIDENCE], *([] if proven else [doubt])),
        path=scene.path(
            f"Where do the waits end? Nowhere: they go round {listed(on_cycle)}.",
            f"Does a majority of the cycle keep one order? {f'Yes: all but {listed(named)}' if convicted else 'No'}.",
        ),
        action=f"Compare the order of the calls on {listed(named)} with their peers'. Neighbours that both send, or "
        "both receive, need batch_isend_irecv. Other hardware will not help.",
        **scene.fields(),
    )
