"""Sums up who waits for whom in one finding, in a few lines however large the job is."""

from collections.abc import Iterator

import numpy as np

from ....schema.verdicts import Verdict, VerdictClass
from ....state.columns import Column, distinct, marked
from ...finding import Finding, Hop
from .graph import Graph

# Follow waits for this many steps from the named ranks, and list this many groups of operations at each step.
_MAX_DEPTH, _MAX_GROUPS = 5, 4


def trace(graph: Graph, finding: Finding) -> list[Hop]:
    """Return the chain of waits, starting at a finding's named ranks. Each waiting rank is in its nearest hop only."""
    numbers = np.array([rank.number for rank in graph.ranks], np.int64)
    front, left = np.isin(numbers, finding.named), np.isin(numbers, finding.waiting)
    hops: list[Hop] = []
    if finding.verdict is Verdict.DEADLOCK or finding.kind == VerdictClass.HARDWARE_FAULT:
        # The named ranks are themselves inside operations, and with a dead link so are their peers.
        own = graph.waits_holding(front)
        inside = graph.ranks_in(own) & (front | left)
        hops += _hops(graph, numbers, 0, own, inside, np.ones(len(numbers), bool))
        front, left = front | inside, left & ~inside
    for depth in range(1, _MAX_DEPTH + 1):
        waits = graph.waits_lacking(front) & graph.waits_holding(left)
        if not waits.any():
            break
        held = graph.ranks_in(waits) & left
        hops += _hops(graph, numbers, depth, waits, held, front)
        front, left = held, left & ~held
    if hops and left.any():
        hops.append(Hop(hops[-1].depth + 1, np.sort(numbers[left]), None, 0, np.sort(numbers[front])))
    return hops


def _hops(graph: Graph, numbers: Column, depth: int, waits: Column, held: Column, awaited: Column) -> Iterator[Hop]:
    table, rows = graph.waits, np.flatnonzero(waits)
    groups = rows
    if len(rows) > _MAX_GROUPS:  # communicators of one size mostly have one role, such as tensor or data groups
        sizes = np.append(graph.job.communicator_table.size, 0)[table.communicator[rows]]
        kinds = 2 * sizes + table.collective[rows]
        groups = np.minimum(distinct(kinds).searchsorted(kinds), _MAX_GROUPS - 1)
    for group in distinct(groups).tolist():
        alike = rows[groups == group]
        these = marked(alike, len(table))
        lacked = graph.ranks_missing_from(these) & awaited
        holders = np.sort(numbers[graph.ranks_in(these) & held])
        yield Hop(depth, holders, graph.wait(alike.item(0)).title, len(alike), np.sort(numbers[lacked]))
