"""Ways to run a data set, each as a list of plans that the simulator or real ranks can execute.

A sample's id is its row in `grids`. `steps` are the samples of each step, as `draw_steps` gives them.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ccld_dcp._planning.costs import Costs, Exchange, Grids, Rates
from ccld_dcp._planning.plan import Placement, Plan
from ccld_dcp._planning.planner import check_fit, plan_step

from .simulator import Timer, bound_of_kinds

Steps = Sequence[np.ndarray]

# Data with more shapes than this is bucketed by length. VideoSys has 25 buckets.
_MOST_BUCKETS = 32


def dcp(steps: Steps, grids: Grids, costs: Costs, world_size: int, *, lockstep: bool = False) -> list[Plan]:
    """The planner as the trainer runs it."""
    return [
        plan_step(ids.tolist(), grids[ids], costs, world_size, lockstep=lockstep, turn=turn)
        for turn, ids in enumerate(steps)
    ]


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


def best_fixed(
    steps: Steps,
    grids: Grids,
    costs: Costs,
    world_size: int,
    *,
    one_size: bool,
    one_recomputation: bool,
    lockstep: bool = False,
) -> tuple[Costs, list[Plan]]:
    """The planner, held to the parallel size, the number of recomputed layers, or both, that suit the whole run best.

    Returns the costs that hold it to them, and its plans. With one size, this is packing balanced by cost.
    """
    drawn, choices = np.unique(grids[np.concatenate(steps)], axis=0, return_counts=True), [costs]
    if one_size:
        choices = [replace(costs, capacity={size: costs.capacity[size]}) for size in costs.sizes(world_size)]
    if one_recomputation:
        choices = [_recomputing(each, layers) for each in choices for layers in range(costs.layers + 1)]
    best, best_seconds = (costs, []), np.inf
    for at_best, place in sorted((bound_of_kinds(*drawn, each, world_size), at) for at, each in enumerate(choices)):
        if at_best < best_seconds:
            plans = (_packing if one_size else dcp)(steps, grids, choices[place], world_size, lockstep=lockstep)
            if (seconds := sum(plan.seconds for plan in plans)) < best_seconds:
                best, best_seconds = (choices[place], plans), seconds
    return best


def _recomputing(costs: Costs, layers: int) -> Costs:
    """The costs under which every pass recomputes exactly so many layers."""
    rest = costs.layers + 1 - layers
    return replace(
        costs, capacity={size: (0,) * layers + (row[layers],) * rest for size, row in costs.capacity.items()}
    )


def _packing(steps: Steps, grids: Grids, costs: Costs, world_size: int, *, lockstep: bool) -> list[Plan]:
    """Plans at the one size that `costs` has. Each group is planned as one large rank, which levels best."""
    (size,), timer = costs.capacity, Timer(grids, costs)

    def spread(plan: Plan) -> Plan:
        passes = []
        for one in plan.placements:
            ranks = range(one.ranks.start * size, one.ranks.stop * size)
            passes += [timer.placement(ranks, one.sample_ids, one.recomputed_layers)] if one.tokens else _resting(ranks)
        if lockstep:
            passes += _resting(range(plan.world_size * size, world_size)) * len(plan.of_rank(0))
        return Plan(world_size, tuple(passes), lockstep)

    return list(map(spread, dcp(steps, grids, _as_one_rank(costs, size), world_size // size, lockstep=lockstep)))


def _sizes_that_hold(grids: Grids, costs: Costs, world_size: int) -> list[int]:
    check_fit(grids, costs, world_size)
    longest = grids.prod(axis=1).max()
    return [size for size in costs.sizes(world_size) if size * costs.capacity[size][-1] >= longest]


def _resting(ranks: range) -> list[Placement]:
    return [Placement(range(rank, rank + 1), (), 0, 0, 0.0) for rank in ranks]


def _as_one_rank(costs: Costs, size: int) -> Costs:
    count, many = len(costs.masks), size << 20

    def terms(recomputed: int) -> np.ndarray:
        fixed = costs.seconds(0, [0.0] * count, size, recomputed)
        sums = [
            costs.seconds(int(row[0]), row[2:], size, recomputed, samples=row[1]) for row in np.eye(count + 2) * many
        ]
        return np.array([fixed, *(np.array(sums) - fixed) / many])

    both = terms(0).tolist(), (terms(costs.layers) - terms(0)).tolist()
    plain, again = (Rates(fixed, token, tuple(pairs), sample) for fixed, token, sample, *pairs in both)
    capacity = {1: tuple(size * held for held in costs.capacity[size])}
    return Costs(costs.layers, 1, costs.masks, plain, again, {1: Exchange(0, 0)}, capacity, size * costs.sample_tokens)
