"""The graph searches, against the transitive closure of seeded graphs."""

import numpy as np
import pytest

from ccld_analyzer.diagnosis.connectivity import components, reached, shortest_cycle


def graph(seed):
    """Random edges, over chains that are longer than the searches' passes over all edges."""
    random = np.random.default_rng(seed)
    nodes = int(random.integers(1, 60))
    order = random.permutation(nodes)
    chains = np.array([order[:-1], order[1:]])[:, random.random(nodes - 1) < random.choice([0, 0.8, 1])]
    others = random.integers(nodes, size=(2, int(nodes * random.choice([0, 0.05, 0.3, 1, 2]))))
    return nodes, *np.append(chains, others, axis=1).astype(np.int32)


def distances(nodes, starts, ends):
    """By Floyd and Warshall."""
    table = np.full((nodes, nodes), np.inf)
    table[starts, ends] = 1
    np.fill_diagonal(table, 0)
    for via in range(nodes):
        table = np.minimum(table, table[:, [via]] + table[[via]])
    return table


def test_the_searches_agree_with_the_closure():
    for seed in range(400):
        nodes, starts, ends = graph(seed)
        steps = distances(nodes, starts, ends)
        leads = steps < np.inf
        joined = distances(nodes, np.append(starts, ends), np.append(ends, starts)) < np.inf
        for strong, expected in ((False, joined), (True, leads & leads.T)):
            labels = components(nodes, starts, ends, strong=strong)
            assert np.array_equal(labels[:, None] == labels, expected), seed
            assert set(labels) == set(range(labels.max() + 1)), seed
        sources = np.arange(nodes)[: seed % 3]
        assert np.array_equal(reached(nodes, starts, ends, sources), leads[sources].any(axis=0)), seed
        if edges := [(start, end) for start, end in zip(starts, ends, strict=True) if leads[end, start]]:
            cycle = shortest_cycle(edges, edges[:3])
            assert len(cycle) == min(steps[end, start] + 1 for start, end in edges[:3]), seed
            assert set(zip(cycle, [*cycle[1:], cycle[0]], strict=True)) <= set(edges), seed


@pytest.mark.parametrize("strong", [False, True])
def test_two_rings_through_16384_ranks_are_two_parts(strong):
    starts = np.random.default_rng(0).permutation(16384).reshape(2, -1)
    ends = np.roll(starts, 1, axis=1)
    labels = components(16384, starts.ravel(), ends.ravel(), strong=strong)
    assert sorted(tuple(set(ring)) for ring in labels[starts].tolist()) == [(0,), (1,)]
    assert reached(16384, starts.ravel(), ends.ravel(), starts[0, :1]).sum() == 8192
