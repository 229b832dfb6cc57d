"""Decides where a step's samples run. Which samples a step has is settled before, so no plan changes the gradient."""

from collections.abc import Sequence

import numpy as np

from ccld_dcp._costs import Costs, Grids
from ccld_dcp._errors import TrainerError
from ccld_dcp._levelling import plan_passes
from ccld_dcp._plan import Placement, Plan
from ccld_dcp._prices import Integers, Pass, Price, Work, prices_of, time_passes, totals, work_of
from ccld_dcp._rounds import plan_rounds


def plan_step(
    sample_ids: Sequence[int], grids: Grids, costs: Costs, world_size: int, *, lockstep: bool = False, turn: int = 0
) -> Plan:
    """Chooses sizes, packing and recomputation so that the step ends soonest. `grids` has a row for each sample.

    `turn`, the step's number, shifts the work among the ranks. Otherwise the same rank would always get the longest
    sample, and an error of the cost model would look like a slow rank.
    """
    if len(sample_ids) != len(grids):
        raise ValueError(f"{len(sample_ids)} samples need as many grids, not {len(grids)}")
    if not len(grids):
        return Plan(world_size, (), lockstep)
    ids = np.asarray(sample_ids)
    _refuse_misfits(grids, costs, world_size, ids)
    work = work_of(grids, costs)
    prices = prices_of(costs, world_size, work)
    if lockstep:
        passes = []
        for one_round in plan_rounds(work, prices, world_size):
            resting = range(sum(one.size for one in one_round), world_size)
            passes += one_round + [Pass(1, rank, []) for rank in resting]
    else:
        passes = sorted(plan_passes(work, prices, world_size), key=lambda one: -one.size)
    return Plan(world_size, _placements(passes, ids, work, prices, _turned(passes, world_size, turn)), lockstep)


def check_fit(grids: Grids, costs: Costs, world_size: int) -> None:
    """Raises `TrainerError` unless every sample of a data set can run. A sample's id is its row."""
    _refuse_misfits(grids, costs, world_size, range(len(grids)))


def _refuse_misfits(grids: Grids, costs: Costs, world_size: int, ids: range | Integers) -> None:
    tokens = grids.prod(axis=1)
    room = {size: size * costs.capacity[size][-1] for size in costs.sizes(world_size)}
    fits = np.zeros(len(tokens), dtype=bool)
    for size, most in room.items():
        fits |= (tokens >= size) & (tokens <= most)
    if fits.all():
        return
    row = int(np.where(fits, -1, tokens).argmax())
    sample, roomiest = f"Sample {ids[row]} has {tokens[row]:,} tokens", max(reversed(room), key=room.__getitem__)
    if tokens[row] <= 0:
        raise TrainerError(f"{sample}. Remove empty samples from the data set.")
    if tokens[row] <= room[roomiest]:
        raise TrainerError(
            f"{sample}: too many for one rank, which holds {room.get(1, 0):,}, and too few to share among more. "
            "Raise memory_limit or max_tokens_per_rank."
        )
    others = int((tokens > room[roomiest]).sum()) - 1
    also = {0: "No other sample is", 1: "1 other sample is"}.get(others, f"{others:,} other samples are")
    raise TrainerError(
        f"{sample}, but at most {room[roomiest]:,} fit, at parallel size {roomiest} with every layer recomputed. "
        f"{also} too long. Raise memory_limit, max_tokens_per_rank or max_parallel_size, use more ranks, "
        "or split the sample."
    )


def _turned(passes: list[Pass], world_size: int, turn: int) -> list[int]:
    """Each rank's stand-in at this turn. Aligned groups map to aligned groups.

    Blocks as large as the largest group rotate, and the ranks in each are mirrored. Ranks past the last whole block
    are then turned among themselves.
    """
    groups = {(one.size, one.first_rank) for one in passes if one.size < world_size}
    stand_ins: list[int] = []
    while (start := len(stand_ins)) < world_size:
        size = max((size for size, first_rank in groups if first_rank >= start), default=1)
        blocks = (world_size - start) // size
        mirror = turn // blocks % size
        stand_ins += [start + ((rank + turn * size) % (blocks * size) ^ mirror) for rank in range(blocks * size)]
    return stand_ins


def _placements(
    passes: list[Pass], ids: Integers, work: Work, prices: dict[int, Price], stand_ins: list[int]
) -> tuple[Placement, ...]:
    sizes, sums = np.array([one.size for one in passes]), totals(work, passes)
    recomputed = np.zeros(len(passes), dtype=np.int64)
    for size, price in prices.items():
        recomputed[sizes == size] = price.recomputed(sums.tokens[sizes == size])
    columns = sums.tokens.tolist(), recomputed.tolist(), time_passes(prices, sizes, sums).tolist()
    id_of = ids.tolist().__getitem__
    placements = []
    for (size, first_rank, rows), tokens, layers, seconds in zip(passes, *columns, strict=True):
        start = stand_ins[first_rank] // size * size
        placements.append(Placement(range(start, start + size), tuple(map(id_of, rows)), tokens, layers, seconds))
    return tuple(placements)
