"""Ranks that wait for each other."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from ..schema.verdicts import Remedy, Severity, Verdict
from ..state.columns import Column, distinct, marked, run_starts
from ..state.ranks import Rank
from ._case import Case
from ._graph import Graph
from ._late import late
from ._wait import Wait
from .connectivity import components, shortest_cycle
from .finding import MAX_SIMILAR, Finding, first_of, numbers
from .wording import MAX_EVIDENCE_LINES, listed, located

# For two waits, the ranks that the first lacks because they are in the second.
_Links = dict[tuple[Wait, Wait], set[Rank]]
_STARTS_TRIED = 32


def find_deadlocks(case: Case) -> list[Finding]:
    findings: list[Finding] = []
    graph, table, examined = case.graph, case.job.rank_table, 0
    knots = sorted(_knots(graph), key=lambda knot: table.number[knot[0]].min())
    only_posted = _have_only_posted(graph)
    for inside, edges, proven in knots:
        quiet_s = table.quiet_s[inside].min().item()
        if quiet_s < case.ask_after_s or table.dead[inside].any():
            continue
        if not case.explained.isdisjoint(ranks := graph.ranks_at(inside)):
            continue
        # A rank that has not waited for what it posted is held by nothing but itself. If that is all of them, they
        # have paused together, as they may in any order.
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
        # Another thread may be in the operation while this one writes a checkpoint.
        working = {rank: case.is_working(rank, quiet_s) for rank in on_cycle}
        if quiet_s < case.patience_s or (None in working.values() and not any(working.values())):
            continue
        free = list(named & posted) if len(posted) < len(ranks) else []
        if busy := [rank for rank in working if working[rank]]:
            findings.append(late(case, Verdict.BUSY, busy))
        elif free and (len(free) == len(culprits) or (not culprits and len(free) < len(named))):
            findings.append(late(case, Verdict.STALLED, free, convicted=bool(culprits)))
        else:
            findings.append(_finding(case, named, links, cycle, convicted=bool(culprits), proven=proven))
        case.explained.update(ranks)
    return first_of(findings, len(findings) + max(examined - MAX_SIMILAR, 0))


def _knots(graph: Graph) -> Iterator[tuple[Column, Column, bool]]:
    """Each knot of waits: its ranks, its places among the graph's edges, and whether every rank is known to be blocked.

    One that is not, and from which a wait also leads out, is only the shadow of the fault at that wait's end.
    """
    if not graph.holders[graph.lacked.rank].any():
        return
    (starts, ends), nodes = graph.edges, len(graph.ranks) + len(graph.waits)
    knots = components(nodes, starts, ends, strong=True)
    within = knots[starts] == knots[ends]
    if not within.any():
        return
    sure = np.flatnonzero(within & _are_sure(graph))
    cores = components(nodes, starts[sure], ends[sure], strong=True)
    sure = sure[cores[starts[sure]] == cores[ends[sure]]]
    shadows = marked(knots[starts[~within]], nodes) | marked(knots[starts[sure]], nodes)
    for edges, labels, proven in (
        (sure, cores, True),
        (np.flatnonzero(within & ~shadows[knots[starts]]), knots, False),
    ):
        edges = edges[labels[starts[edges]].argsort(kind="stable")]
        for own in np.split(edges, np.flatnonzero(run_starts(labels[starts[edges]])))[1:]:
            yield distinct(starts[own[own < len(graph.held.rank)]]), own, proven


def _are_sure(graph: Graph) -> Column:
    """By edge."""
    # A GPU's operation blocks only what has been submitted behind it. The host is free to be late for the rest.
    on_gpu = marked(graph.held.rank[_on_gpu(graph)[graph.held.wait]], len(graph.ranks))
    lacked = graph.lacked
    return np.append(graph.held.blocked, ~graph.waits.guessed[lacked.wait] & (lacked.queued | ~on_gpu[lacked.rank]))


def _have_only_posted(graph: Graph) -> Column:
    """By rank."""
    posted = (graph.waits.certain & ~_on_gpu(graph))[graph.held.wait] & ~graph.held.blocked
    return ~marked(graph.held.rank[~posted], len(graph.ranks))


def _on_gpu(graph: Graph) -> Column:
    """By wait."""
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
    cycle = shortest_cycle(list(links), list(links)[:: len(links) // _STARTS_TRIED + 1])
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
    elif not case.job.coverage.has_timing:
        summary = f"{located(named)} were left waiting for each other."
    else:
        summary = f"{located(named)} have waited for each other for {scene.waited_s:.0f} s."
    doubt = "ccld cannot see that every one of them is blocked. One may have posted its operation early, and stalled."
    lines = (
        f"In {held.title}, and missing from {lacking.title}: {listed(links[lacking, held])}." for lacking, held in cycle
    )
    return Finding(
        verdict=Verdict.DEADLOCK,
        severity=Severity.CRITICAL if proven else scene.severity,
        remedy=Remedy.FIX_CODE if proven or convicted else Remedy.INVESTIGATE,
        culprits=numbers(named) if convicted else (),
        suspects=() if convicted else numbers(named),
        summary=summary,
        evidence=(*list(lines)[:MAX_EVIDENCE_LINES], *([] if proven else [doubt])),
        path=scene.path(
            f"Where do the waits end? Nowhere: they go round {listed(on_cycle)}.",
            f"Does a majority of the cycle keep one order? {f'Yes: all but {listed(named)}' if convicted else 'No'}.",
        ),
        action=f"Compare the order of the calls on {listed(named)} with their peers'. Neighbours that both send, or "
        "both receive, need batch_isend_irecv. Other hardware will not help.",
        **scene.fields(),
    )
