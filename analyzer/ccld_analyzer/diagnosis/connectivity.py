"""Graph algorithms. Nodes are numbered from 0, and edges are two columns: their starts and their ends."""

from collections.abc import Hashable, Sequence
from typing import TypeVar

import numpy as np

from ..state.columns import Column, marked

_Node = TypeVar("_Node", bound=Hashable)
# Most graphs of waits are wide and shallow, so a few passes over all edges settle them. A long chain would take a pass
# for each link, so what is left after this many is searched node by node.
_MAX_PASSES = 8


def components(nodes: int, starts: Column, ends: Column, *, strong: bool = False) -> Column:
    """Label each node with its connected component, or with `strong`, its strongly connected component."""
    if not len(starts):
        return np.arange(nodes)
    starts, ends = starts.astype(np.intp), ends.astype(np.intp)
    roots = _strong_roots(nodes, starts, ends) if strong else _weak_roots(nodes, starts, ends)
    return np.asarray(np.cumsum(roots == np.arange(nodes))[roots] - 1)


def reached(nodes: int, starts: Column, ends: Column, sources: Column) -> Column:
    """Return a mask of the nodes that can be reached from `sources`, the sources included."""
    seen = marked(sources, nodes)
    for _ in range(_MAX_PASSES):
        followed = seen[starts]
        if not followed.any():
            return seen
        seen[ends[followed]] = True
        left = ~seen[ends]
        starts, ends = starts[left], ends[left]
    found = _search(_successors(nodes, starts, ends), starts[seen[starts]].tolist())
    seen[list(found)] = True
    return seen


def shortest_cycle(edges: Sequence[tuple[_Node, _Node]], through: Sequence[tuple[_Node, _Node]]) -> list[_Node]:
    """Find the shortest cycle that passes through one of the edges in `through`. Every edge must lie on a cycle."""
    numbers, starts, ends = _numbered(edges)
    nodes, successors, cycles = list(numbers), _successors(len(numbers), starts, ends), []
    for first, second in through:
        before, cycle = _search(successors, [numbers[second]]), [numbers[first]]
        while cycle[-1] != numbers[second]:
            cycle.append(before[cycle[-1]])
        cycles.append([nodes[number] for number in reversed(cycle)])
    return min(cycles, key=len)


def clusters(edges: Sequence[tuple[_Node, _Node]]) -> list[set[frozenset[_Node]]]:
    """Group edges by connected component, ignoring their direction."""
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


def _weak_roots(nodes: int, starts: Column, ends: Column) -> Column:
    """Find each node's root, the lowest node of its component. Each round joins a root to its lowest neighbour."""
    roots = np.arange(nodes)
    while (apart := starts != ends).any():
        starts, ends = starts[apart], ends[apart]
        np.minimum.at(roots, np.maximum(starts, ends), np.minimum(starts, ends))
        while ((above := roots[roots]) != roots).any():
            roots = above
        starts, ends = roots[starts], roots[ends]
    return roots


def _strong_roots(nodes: int, starts: Column, ends: Column) -> Column:
    """Find each node's root, which is one node that stands for its whole strongly connected component."""
    roots = np.arange(nodes)
    for _ in range(_MAX_PASSES):
        # An edge is on no cycle unless one edge leads to it, and one leads on from it.
        kept = marked(ends, nodes)[starts] & marked(starts, nodes)[ends]
        starts, ends = starts[kept], ends[kept]
        if not len(starts):
            return roots
    # A deadlock is usually one large component, which contains the node with the most edges.
    hub = np.bincount(starts).argmax(axis=0, keepdims=True)
    large = reached(nodes, starts, ends, hub) & reached(nodes, ends, starts, hub)
    roots[large] = hub
    kept = ~large[starts] & ~large[ends]
    if kept.any():
        found = _kosaraju(nodes, starts[kept], ends[kept])
        roots[list(found)] = list(found.values())
    return roots


def _kosaraju(nodes: int, starts: Column, ends: Column) -> dict[int, int]:
    """Map each node that has an edge to the root of its strongly connected component, by Kosaraju's algorithm."""
    (onward, bounds), seen, finished = _successors(nodes, starts, ends), set(), []
    stack = starts.tolist()
    while stack:
        node = stack.pop()
        if node < 0:  # all that it leads to has been searched
            finished.append(~node)
        elif node not in seen:
            seen.add(node)
            stack.append(~node)
            stack += onward[bounds[node] : bounds[node + 1]]
    back, bounds = _successors(nodes, ends, starts)
    roots: dict[int, int] = {}
    for root in reversed(finished):
        stack = [root]
        while stack:
            if (node := stack.pop()) not in roots:
                roots[node] = root
                stack += back[bounds[node] : bounds[node + 1]]
    return roots


def _successors(nodes: int, starts: Column, ends: Column) -> tuple[list[int], list[int]]:
    """Return adjacency lists as (ends, bounds): the successors of node n are ends[bounds[n] : bounds[n + 1]]."""
    bounds = np.append(0, np.bincount(starts, minlength=nodes).cumsum())
    return ends[np.lexsort((ends, starts))].tolist(), bounds.tolist()


def _search(successors: tuple[list[int], list[int]], sources: list[int]) -> dict[int, int]:
    """Search breadth first, and map each node that is found to the one before it."""
    (onward, bounds), before = successors, {source: source for source in sources}
    queue = list(before)
    for node in queue:
        for successor in onward[bounds[node] : bounds[node + 1]]:
            if successor not in before:
                before[successor] = node
                queue.append(successor)
    return before
