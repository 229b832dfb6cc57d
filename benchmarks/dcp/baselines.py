"""Ways to run a data set, each as a list of plans that the simulator or real ranks can execute.

A sample's id is its row in `grids`. `steps` are the samples of each step, as `draw_steps` gives them.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ccld_dcp._planning.costs import Costs, Exchange, Grids, Rates
from ccld_dcp._planning.plan import Placement, Plan
from ccld_dcp._planning.planner import check_fit, plan_step

from .simulator import Timer

Steps = Sequence[np.ndarray]

# Data with more shapes than this is bucketed by length. VideoSys has 25 buckets.
_MOST_BUCKETS = 32


def dcp(steps: Steps, grids: Grids, costs: Costs, world_size: int, *, lockstep: bool = False) -> list[Plan]:
    """The planner as the trainer runs it."""
    return [
        plan_step(ids.tolist(), grids[ids], costs, world_size, lockstep=lockstep, turn=turn)
        for turn, ids in enumerate(steps)
    ]


def inter_only(steps: Steps, grids: Grids, costs: Costs, world_size: int, *, lockstep: bool = False) -> list[Plan]:
    """The planner, with every layer always recomputed."""
    capacity = {size: (0,) * costs.layers + held[-1:] for size, held in costs.capacity.items()}
    return dcp(steps, grids, replace(costs, capacity=capacity), world_size, lockstep=lockstep)


def bucket_parallel(
    grids: Grids,
    costs: Costs,
    world_size: int,
    *,
    trimmed: bool,
    doubling: bool = False,
    seed: int = 0,
    buckets_per_doubling: int = 1,
    lockstep: bool = False,
) -> list[Plan]:
    """One batch of like samples for each group and step, at the size that the longest needs, all recomputed.

    A bucket's batch size is the largest that fits; with `doubling` the largest power of two, which is what VideoSys's
    profiler finds. If `trimmed`, it is then cut towards the median bucket's time, as DCP's authors do. No padding is
    charged. The steps are its own, since it cannot accumulate.
    """
    size = _sizes_that_hold(grids, costs, world_size)[0]
    tokens, random, timer = grids.prod(axis=1), np.random.default_rng(seed), Timer(grids, costs)
    shapes, labels = np.unique(grids, axis=0, return_inverse=True)
    if len(shapes) > _MOST_BUCKETS:
        labels = np.ceil(np.log2(tokens) * buckets_per_doubling)
    buckets = [random.permutation(np.flatnonzero(labels.ravel() == label)) for label in np.unique(labels)]
    counts = [size * costs.capacity[size][-1] // int(tokens[ids].max()) for ids in buckets]
    if doubling:
        counts = [1 << count.bit_length() - 1 for count in counts]

    def seconds(ids: np.ndarray, count: int) -> float:
        pairs = [mask.pairs(grids[ids]).mean() * count for mask in costs.masks]
        return costs.seconds(round(tokens[ids].mean() * count), pairs, size, costs.layers)

    if trimmed:
        full = [seconds(ids, count) for ids, count in zip(buckets, counts, strict=True)]
        cuts = np.minimum(1, np.median(full) / np.array(full))
        counts = [max(1, round(count * cut)) for count, cut in zip(counts, cuts.tolist(), strict=True)]
    batches = [
        ids[start : start + count].tolist()
        for ids, count in zip(buckets, counts, strict=True)
        for start in range(0, len(ids), count)
    ]
    random.shuffle(batches)
    groups, plans = world_size // size, []
    for start in range(0, len(batches), groups):
        drawn = enumerate(batches[start : start + groups])
        passes = [timer.placement(range(at * size, (at + 1) * size), ids, costs.layers) for at, ids in drawn]
        if lockstep:
            passes += _resting(range(len(passes) * size, world_size))
        plans.append(Plan(world_size, tuple(passes), lockstep))
    return plans


def best_bucket_parallel(
    grids: Grids, costs: Costs, world_size: int, *, seed: int = 0, lockstep: bool = False, step_seconds: float = 0.0
) -> list[Plan]:
    """The quickest `bucket_parallel`, trimmed or not, with any batch size and three widths of bucket."""
    runs = (
        bucket_parallel(grids, costs, world_size, trimmed=trimmed, seed=seed, buckets_per_doubling=n, lockstep=lockstep)
        for trimmed in (False, True)
        for n in (1, 2, 4)
    )
    return min(runs, key=lambda plans: sum(plan.seconds + step_seconds for plan in plans))


def balanced_packing(
    steps: Steps, grids: Grids, costs: Costs, world_size: int, *, lockstep: bool = False
) -> list[Plan]:
    """Packing balanced by cost, at the one size and the one amount of recomputation that are best for the whole run.

    Each group is planned as one large rank. So it packs, sizes its passes and levels as well as our planner does, and
    differs only in what it may choose.
    """
    drawn = grids[np.concatenate(steps)]
    tokens, pairs = int(drawn.prod(axis=1).sum()), [mask.pairs(drawn).sum() for mask in costs.masks]
    longest, timer = grids.prod(axis=1).max(), Timer(grids, costs)

    def if_level(size: int, recomputed: int) -> float:
        more_passes = max(0.0, tokens / (size * costs.capacity[size][recomputed]) - 1)
        fixed = costs.seconds(0, [0.0] * len(pairs), size, recomputed)
        return (costs.seconds(tokens, pairs, size, recomputed) + more_passes * fixed) / (world_size // size)

    def spread(plan: Plan, size: int, recomputed: int) -> Plan:
        passes = []
        for one in plan.placements:
            ranks = range(one.ranks.start * size, one.ranks.stop * size)
            passes += [timer.placement(ranks, one.sample_ids, recomputed)] if one.sample_ids else _resting(ranks)
        if lockstep:
            passes += _resting(range(plan.world_size * size, world_size)) * len(plan.of_rank(0))
        return Plan(world_size, tuple(passes), lockstep)

    settings = sorted(
        (if_level(size, recomputed), size, recomputed)
        for size in _sizes_that_hold(grids, costs, world_size)
        for recomputed, held in enumerate(costs.capacity[size])
        if held * size >= longest
    )
    best, best_seconds = [], np.inf
    for at_best, size, recomputed in settings:
        if at_best < best_seconds:
            plans = dcp(steps, grids, _as_one_rank(costs, size, recomputed), world_size // size, lockstep=lockstep)
            plans = [spread(plan, size, recomputed) for plan in plans]
            if (seconds := sum(plan.seconds for plan in plans)) < best_seconds:
                best, best_seconds = plans, seconds
    return best


def _sizes_that_hold(grids: Grids, costs: Costs, world_size: int) -> list[int]:
    check_fit(grids, costs, world_size)
    longest = grids.prod(axis=1).max()
    return [size for size in costs.sizes(world_size) if size * costs.capacity[size][-1] >= longest]


def _resting(ranks: range) -> list[Placement]:
    return [Placement(range(rank, rank + 1), (), 0, 0, 0.0) for rank in ranks]


def _as_one_rank(costs: Costs, size: int, recomputed: int) -> Costs:
    count, room = len(costs.masks), size * costs.capacity[size][recomputed]
    fixed = costs.seconds(0, [0.0] * count, size, recomputed)
    token = (costs.seconds(room, [0.0] * count, size, recomputed) - fixed) / room
    pairs = tuple((costs.seconds(0, row, size, recomputed) - fixed) / room**2 for row in np.eye(count) * room**2)
    rates, nothing = Rates(fixed, token, pairs), Rates(0.0, 0.0, (0.0,) * count)
    return Costs(0, 1, costs.masks, rates, nothing, {1: Exchange(0.0, 0.0)}, {1: (room,)})
