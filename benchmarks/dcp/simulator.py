"""Executes plans on paper, and bounds what any plan could achieve. A sample's id is its row in the data set's grids."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ccld_dcp._planning.costs import Costs, Grids
from ccld_dcp._planning.plan import Placement, Plan


@dataclass(frozen=True)
class Outcome:
    """A simulated run."""

    step_seconds: tuple[float, ...]
    idle_share: float  # of all ranks' time

    @property
    def seconds(self) -> float:
        return sum(self.step_seconds)


class Timer:
    """Times passes over one data set by `Costs.seconds` alone, so that nothing rests on the planner's own sums."""

    def __init__(self, grids: Grids, costs: Costs) -> None:
        self._costs = costs
        self._columns = np.stack(
            [grids.prod(axis=1), *(mask.pairs(grids) for mask in costs.masks)], axis=1, dtype=float
        )

    def placement(self, ranks: range, sample_ids: Sequence[int], recomputed: int) -> Placement:
        """The pass with its tokens and its time. Raises `MemoryError` if it overflows a rank."""
        if not sample_ids:
            return Placement(ranks, (), 0, 0, 0.0)
        tokens, *pairs = self._columns[list(sample_ids)].sum(axis=0).tolist()
        tokens, size = int(tokens), len(ranks)
        fields = (len(sample_ids) - 1) * self._costs.sample_tokens
        if tokens > size * (self._costs.capacity[size][recomputed] - fields):
            raise MemoryError(f"{tokens:,} tokens overflow {size} ranks with {recomputed} layers recomputed")
        seconds = self._costs.seconds(tokens, pairs, size, recomputed, samples=len(sample_ids))
        return Placement(ranks, tuple(sample_ids), tokens, recomputed, seconds)


def simulate(
    plans: Iterable[Plan], grids: Grids, costs: Costs, *, step_seconds: float = 0.0, filler_seconds: float = 0.0
) -> Outcome:
    """Runs the plans under `costs`, which need not be the ones that made them.

    A pass starts when all its ranks are free, and in lockstep when the round before has ended. A step ends with its
    last pass, plus `step_seconds` for gradient reduction and the optimizer. A rank that sits out a round, or a whole
    step, runs a filler of `filler_seconds`, which counts as idle.
    """
    timer = Timer(grids, costs)
    walls, worked, offered = [], 0.0, 0.0
    for plan in plans:
        free_at, done = [0.0] * plan.world_size, [0] * plan.world_size
        round_ends = [0.0]
        for one in _by_round(plan) if plan.lockstep else plan.placements:
            ranks, number = slice(one.ranks.start, one.ranks.stop), done[one.ranks.start]
            seconds = timer.placement(one.ranks, one.sample_ids, one.recomputed_layers).seconds
            worked += seconds * len(one.ranks)
            start = round_ends[number] if plan.lockstep else max(free_at[ranks])
            end = start + (seconds if one.sample_ids else filler_seconds)
            free_at[ranks], done[ranks] = [end] * len(one.ranks), [count + 1 for count in done[ranks]]
            if plan.lockstep:
                round_ends[number + 1 :] = [max([end, *round_ends[number + 1 :]])]
        walls.append(max(*free_at, 0.0 if all(done) else filler_seconds) + step_seconds)
        worked += step_seconds * plan.world_size
        offered += walls[-1] * plan.world_size
    return Outcome(tuple(walls), 1 - worked / offered if offered else 0.0)


def _by_round(plan: Plan) -> Iterable[Placement]:
    for together in zip(*map(plan.of_rank, range(plan.world_size)), strict=True):
        if any(together[rank] is not one for one in together for rank in one.ranks):
            raise ValueError("A group's ranks reach its pass in different rounds, and would hang")
        yield from (one for rank, one in enumerate(together) if rank == one.ranks.start)


def bound(grids: Grids, costs: Costs, world_size: int) -> float:
    """Seconds that no plan for these samples can beat: the larger of two limits.

    No step is shorter than its slowest sample, alone at its quickest size. And none is shorter than its samples'
    work spread evenly, each at the size and recomputation that are cheapest for it, and charged only the part of a
    pass's fixed cost that its tokens fill of a full pass.
    """
    return bound_of_kinds(*np.unique(grids, axis=0, return_counts=True), costs, world_size)


def bound_of_kinds(kinds: Grids, counts: np.ndarray, costs: Costs, world_size: int) -> float:
    """`bound`, for so many samples of each distinct grid. It is infinite if one does not fit."""
    tokens, pairs = kinds.prod(axis=1), [mask.pairs(kinds) for mask in costs.masks]
    no_pairs = [0.0] * len(pairs)
    cheapest, quickest = np.full(len(kinds), np.inf), np.full(len(kinds), np.inf)
    for size in costs.sizes(world_size):
        for recomputed, held in enumerate(costs.capacity[size]):
            if held:
                fixed = costs.seconds(0, no_pairs, size, recomputed)
                full = costs.seconds(held * size, no_pairs, size, recomputed)
                attention = costs.seconds(0, pairs, size, recomputed, samples=1) - fixed
                fits = tokens <= held * size
                cheapest = np.minimum(cheapest, np.where(fits, tokens / held * full + attention * size, np.inf))
                alone = costs.seconds(tokens, pairs, size, recomputed, samples=1)
                quickest = np.minimum(quickest, np.where(fits, alone, np.inf))
    return float(max((cheapest * counts).sum() / world_size, quickest.max()))
