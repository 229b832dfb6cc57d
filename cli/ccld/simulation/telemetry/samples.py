"""Simulates the timing samples and call hashes that agents send. Unsampled collectives are never computed."""

import functools

import numpy as np

from ccld_probe.agent.ranks.sampling import MARKS_PER_READ, TIMINGS_PER_READ, strides
from ccld_proto.tables import MARK, TIMING, Rows

from ..cluster.groups import USED
from ..cluster.state import Cluster
from ..timing.layout import Array

# A GPU's clock counts from about the Unix epoch, and those of two GPUs are days apart and drift.
GPU_EPOCH_NS, CLOCKS_APART_NS = 1_800_000_000 * 10**9, 10**15
_DRIFT = 50e-6
# Random weights that hash a rank's counts, so that ranks with equal counts share one computation.
_MIX = np.random.default_rng(0).integers(1, 2**62, USED)


class Samples:
    """Samples the operations that ranks ran between two reads. Its methods return rows, and each row's rank index."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, rng = cluster, np.random.default_rng([cluster.scenario.seed, 6])
        self._origins_ns = GPU_EPOCH_NS + rng.integers(CLOCKS_APART_NS, size=cluster.layout.size)
        self._speeds = 1 + rng.uniform(0, _DRIFT, cluster.layout.size)

    def timings(self, ranks: Array, before: Array, completed: Array) -> tuple[Rows, Array]:
        calls, steps = self._cluster.calls, self._cluster.steps
        owners, groups, sequences = self._chosen(before, completed, TIMINGS_PER_READ)
        keys, which = np.unique(sequences * USED + groups, return_inverse=True)
        points, times_ns = np.zeros(len(keys), TIMING), np.empty((len(keys), len(ranks), 4), np.int64)
        for index, key in enumerate(keys.tolist()):
            sequence, group = divmod(key, USED)
            step, place = divmod(sequence - 1, int(calls.each_step[group]))
            function, size, moved = calls.describe(group, sequence)
            points[index] = sequence, 0, 0, 0, moved, size, 0, group + 1, step, function, 0, 0
            steps[step - steps[0].number].point(group, place).take(ranks, axis=0, out=times_ns[index])
        rows, whose = points.take(which), ranks[owners]
        own_ns = times_ns.reshape(-1, 4).take(which * len(ranks) + owners, axis=0)
        clock_ns, rows["busy_ns"], rows["idle_ns"], rows["duration_ns"] = own_ns.T
        rows["clock_ns"] = self._origins_ns[whose] + (clock_ns * self._speeds[whose]).astype(np.int64)
        return rows, owners

    def marks(self, ranks: Array, before: Array, submitted: Array) -> tuple[Rows, Array]:
        owners, groups, numbers = self._chosen(before, submitted, MARKS_PER_READ)
        rows = np.zeros(len(owners), MARK)
        rows["call"], rows["communicator"] = numbers, groups + 1
        rows["hash"] = self._cluster.calls.hashes(ranks[owners], groups, numbers)
        return rows, owners

    def _chosen(self, before: Array, after: Array, budget: int) -> tuple[Array, Array, Array]:
        lost = self._cluster.steps[0].number * self._cluster.calls.each_step
        before, after = np.maximum(before[:, :USED], lost), np.maximum(after[:, :USED], lost)
        counts = after - before
        _, examples, which = np.unique(counts @ _MIX, return_index=True, return_inverse=True)
        each = np.array([_strides(tuple(row), budget) for row in counts[examples].tolist()])[which].ravel()
        cells, multiples = between(before.ravel() // each, after.ravel() // each)
        return cells // USED, cells % USED, multiples * each[cells]


_strides = functools.lru_cache(maxsize=4096)(strides)


def between(after: Array, last: Array) -> tuple[Array, Array]:
    """Expand each range (after[i], last[i]] into its integers. Return the `i` of each integer, and the integers."""
    counts = np.maximum(last - after, 0)
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) + (last + 1 - counts.cumsum())[owners]
