"""Questions about a graph whose nodes are numbered from 0, and whose edges are given as two columns."""

from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

import numpy as np
from scipy.sparse import csgraph, csr_array

from ..state._columns import Column, marked

_Node = TypeVar("_Node", bound=Hashable)


def components(nodes: int, starts: Column, ends: Column, *, strong: bool = False) -> Column:
    """A label for each node, equal where they are connected, or with `strong` where each leads to the other."""
    if not len(starts):
        return np.arange(nodes)
    matrix = _matrix(nodes, starts, ends)
    return np.asarray(csgraph.connected_components(matrix, connection="strong" if strong else "weak")[1])


def reached(nodes: int, starts: Column, ends: Column, sources: Column) -> Column:
    """Whether each node is one of `sources`, or one of them leads to it."""
    matrix = _matrix(nodes + 1, np.append(starts, np.full(len(sources), nodes)), np.append(ends, sources))
    return marked(csgraph.breadth_first_order(matrix, nodes, return_predecessors=False), nodes + 1)[:nodes]


def shortest_cycle(edges: Sequence[tuple[_Node, _Node]], through: Sequence[tuple[_Node, _Node]]) -> list[_Node]:
    """Of those that pass through one of some edges. Every edge lies on a cycle."""
    numbers, starts, ends = _numbered(edges)
    nodes, matrix, cycles = list(numbers), _matrix(len(numbers), starts, ends), []
    for first, second in through:
        before, cycle = csgraph.breadth_first_order(matrix, numbers[second])[1], [numbers[first]]
        while cycle[-1] != numbers[second]:
            cycle.append(before[cycle[-1]])
        cycles.append([nodes[number] for number in reversed(cycle)])
    return min(cycles, key=len)


def clusters(edges: Sequence[tuple[_Node, _Node]]) -> list[set[frozenset[_Node]]]:
    """The edges of each connected part, whichever way they point."""
    numbers, starts, ends = _numbered(edges)
    parts: dict[int, set[frozenset[_Node]]] = {}
    for label, edge in zip(components(len(numbers), starts, ends)[starts].tolist(), edges, strict=True):
        parts.setdefault(label, set()).add(frozenset(edge))
    return list(parts.values())


def common_ends(cluster: set[frozenset[_Node]]) -> frozenset[_Node]:
    return frozenset.intersection(*cluster)


def _numbered(edges: Sequence[tuple[_Node, _Node]]) -> tuple[dict[_Node, int], Column, Column]:
    numbers: dict[_Node, int] = {}
    ends = np.array([numbers.setdefault(node, len(numbers)) for edge in edges for node in edge], np.intp)
    return numbers, ends[::2], ends[1::2]


def _matrix(nodes: int, starts: Column, ends: Column) -> Any:
    return csr_array((np.ones(len(starts)), (starts.astype(np.int32), ends.astype(np.int32))), (nodes, nodes))
