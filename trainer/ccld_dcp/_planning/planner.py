"""The planner's entry point. It places samples that were already chosen, so no plan changes a step's gradient."""

from collections.abc import Sequence

import numpy as np

from .._errors import TrainerError
from .balancing import plan_passes
from .costs import Costs, Grids
from .plan import Placement, Plan
from .prices import Integers, Pass, Price, Work, prices_of, time_passes, totals, work_of
from .rounds import plan_rounds


def plan_step(
    sample_ids: Sequence[int], grids: Grids, costs: Costs, world_size: int, *, lockstep: bool = False, turn: int = 0
) -> Plan:
    """Choose the parallel sizes, packing and recomputation that end a step soonest. `grids` has a row per sample.

    `turn`, the step's number, rotates the work among the ranks. Otherwise the same rank would always get the longest
    sample, and an error in the cost model would look like a slow rank.
    """
    if len(sample_ids) != len(grids):
        raise ValueError(f"{len(sample_ids)} samples need as many grids, not {len(grids)}")
    if not len(grids):
        return Plan(world_size, (), lockstep)
    ids = np.asarray(sample_ids)
    check_fit(grids, costs, world_size, ids)
    work = work_of(grids, costs)
    prices = prices_of(costs, world_size, work)
    if lockstep:
        passes = []
        for one_round in plan_rounds(work, prices, world_size):
            resting = range(sum(one.size for one in one_round), world_size)
            passes += one_round + [Pass(1, rank, []) for rank in resting]
    else:
        passes = sorted(plan_passes(work, prices, world_size), key=lambda one: -one.size)
    return Plan(world_size, _placements(passes, ids, work, prices, _rotate_ranks(passes, world_size, turn)), lockstep)


def check_fit(grids: Grids, costs: Costs, world_size: int, ids: Integers | None = None) -> None:
    """Raise `TrainerError` if a sample fits no parallel size. The error names it by `ids`, or else by its row."""
    tokens = grids.prod(axis=1)
    room = {size: size * costs.capacity[size][-1] for size in costs.sizes(world_size)}
    fits = np.zeros(len(tokens), dtype=bool)
    for size, max_tokens in room.items():
        fits |= (tokens >= size) & (tokens <= max_tokens)
    if fits.all():
        return
    row = int(np.where(fits, -1, tokens).argmax())
    sample = f"Sample {row if ids is None else ids[row]} has {tokens[row]:,} tokens"
    best_size = max(reversed(room), key=room.__getitem__)
    if tokens[row] <= 0:
        raise TrainerError(f"{sample}. Remove empty samples from the data set.")
    if tokens[row] <= room[best_size]:
        raise TrainerError(
            f"{sample}: too many for one rank, which holds {room.get(1, 0):,}, and too few to share among more. "
            "Raise memory_limit or max_tokens_per_rank."
        )
    others = int((tokens > room[best_size]).sum()) - 1
    also = {0: "No other sample is", 1: "1 other sample is"}.get(others, f"{others:,} other samples are")
    raise TrainerError(
        f"{sample}, but at most {room[best_size]:,} fit, at parallel size {best_size} with every layer recomputed. "
        f"{also} too long. Raise memory_limit, max_tokens_per_rank or max_parallel_size, use more ranks, "
        "or split the sample."
    )


def _rotate_ranks(passes: list[Pass], world_size: int, turn: int) -> list[int]:
    """Return the rank that takes over each rank's work in step number `turn`. Aligned groups stay aligned.

    Blocks of ranks as large as the largest group rotate, and the ranks in each block are mirrored. Ranks after the last
    whole block are then rotated among themselves.
    """
    groups = {(one.size, one.first_rank) for one in passes if one.size < world_size}
    rotated: list[int] = []
    while (start := len(rotated)) < world_size:
        size = max((size for size, first_rank in groups if first_rank >= start), default=1)
        blocks = (world_size - start) // size
        mirror = turn // blocks % size
        rotated += [start + ((rank + turn * size) % (blocks * size) ^ mirror) for rank in range(blocks * size)]
    return rotated


def _placements(
    passes: list[Pass], ids: Integers, work: Work, prices: dict[int, Price], rotated: list[int]
) -> tuple[Placement, ...]:
    sizes, sums = np.array([one.size for one in passes]), totals(work, passes)
    recomputed = np.zeros(len(passes), dtype=np.int64)
    for size, price in prices.items():
        recomputed[sizes == size] = price.recomputed(sums.take(np.flatnonzero(sizes == size)))
    columns = sums.tokens.tolist(), recomputed.tolist(), time_passes(prices, sizes, sums).tolist()
    id_of = ids.tolist().__getitem__
    placements = []
    for (size, first_rank, rows), tokens, layers, seconds in zip(passes, *columns, strict=True):
        start = rotated[first_rank] // size * size
        placements.append(Placement(range(start, start + size), tuple(map(id_of, rows)), tokens, layers, seconds))
    return tuple(placements)
