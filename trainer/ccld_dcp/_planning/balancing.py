"""Plans a step in which ranks need not run in lockstep: it makes a few draft plans, and improves the best by swaps."""

from typing import NamedTuple

import numpy as np

from .packing import pack, size_choices
from .prices import Floats, Pass, Price, Work, time_passes, totals
from .rounds import plan_rounds
from .swaps import swap

# Planning stops within the first fraction of a perfectly balanced step, since the cost model's error is several times
# larger. If another draft would take longer than it could save, planning stops sooner, but within the second fraction.
_CLOSE_ENOUGH, _MAX_IMBALANCE = 0.005, 0.02
_DRAFT_SECONDS_PER_SAMPLE = 2e-6
# Up to this many samples, the fixed cost of a pass matters enough that a lockstep plan, which has few passes, may win.
_FEW_SAMPLES = 100
# The max number of drafts that are improved by swaps. The best draft often does not give the best final plan.
_FINALISTS = 3
# Planning must not read a clock, so it limits its effort by counting searches for a swap. It gets one search for each
# 0.1 s of the step, which costs about 0.5% of the step, within the limits below.
_STEP_SECONDS_PER_SEARCH = 0.1
_MIN_SEARCHES, _MAX_SEARCHES = 16, 200
# The search gives up after it has paired the slowest rank with this many of the least busy ranks without a gain.
_PARTNERS = 4

_Group = tuple[int, int]  # size and first rank


class _Draft(NamedTuple):
    passes: list[Pass]
    busy: Floats  # each rank's seconds

    def seconds(self) -> float:
        return float(self.busy.max())


def plan_passes(work: Work, prices: dict[int, Price], world_size: int) -> list[Pass]:
    """Return a step's passes, unordered. Larger groups will run first, so no rank waits and only its total counts."""
    drafts: list[_Draft] = []
    best, goal = np.inf, np.inf
    for level, sizes in size_choices(work, prices, world_size):
        target = level + np.clip(len(sizes) * _DRAFT_SECONDS_PER_SAMPLE, level * _CLOSE_ENOUGH, level * _MAX_IMBALANCE)
        goal = min(goal, target)
        if target < best:
            drafts.append(_timed(pack(work, sizes, prices, world_size), work, prices, world_size))
            best = min(best, drafts[-1].seconds())
        if best <= goal:
            return min(drafts, key=_Draft.seconds).passes
    if len(work.tokens) <= _FEW_SAMPLES:
        in_rounds = [one for together in plan_rounds(work, prices, world_size) for one in together]
        drafts.append(_timed(in_rounds, work, prices, world_size))
    searches = int(np.clip(best / _STEP_SECONDS_PER_SEARCH, _MIN_SEARCHES, _MAX_SEARCHES))
    drafts.sort(key=_Draft.seconds)
    for place, draft in enumerate(drafts[:_FINALISTS]):
        drafts[place], searches = _improved(draft, work, prices, goal, searches)
        if not searches or drafts[place].seconds() <= goal:
            break
    return min(drafts, key=_Draft.seconds).passes


def _timed(passes: list[Pass], work: Work, prices: dict[int, Price], world_size: int) -> _Draft:
    sizes, first_ranks = np.array([one.size for one in passes]), np.array([one.first_rank for one in passes])
    seconds = time_passes(prices, sizes, totals(work, passes))
    busy = np.zeros(world_size)
    for size in prices:
        groups = world_size // size
        sums = np.bincount(first_ranks[sizes == size] // size, seconds[sizes == size], groups)
        busy[: groups * size] += np.repeat(sums, size)
    return _Draft(passes, busy)


def _improved(draft: _Draft, work: Work, prices: dict[int, Price], goal: float, searches: int) -> tuple[_Draft, int]:
    """Swap samples between the slowest rank and others while that helps. Return the result and the searches left."""
    busy = draft.busy.copy()
    by_group: dict[_Group, list[Pass]] = {}
    for one in draft.passes:
        by_group.setdefault((one.size, one.first_rank), []).append(one)
    failures = 0
    while searches and busy.max() > goal and failures < min(_PARTNERS, max(len(busy) - 1, 1)):
        ranks = int(busy.argmax()), int(np.argsort(busy, kind="stable")[failures])
        groups = sorted({(size, rank - rank % size) for size in prices for rank in ranks})
        groups = [(size, first_rank) for size, first_rank in groups if first_rank + size <= len(busy)]
        passes = [one for group in groups for one in (*by_group.get(group, ()), Pass(*group, []))]
        failures = 0 if swap(passes, busy, work, prices) else failures + 1
        for group in groups:
            by_group[group] = [one for one in passes if one.rows and (one.size, one.first_rank) == group]
        searches -= 1
    return _Draft([one for passes in by_group.values() for one in passes], busy), searches
