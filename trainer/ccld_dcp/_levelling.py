"""A step in which ranks run at their own pace: the best of a few drafts, improved by trades between passes."""

from typing import NamedTuple

import numpy as np

from ccld_dcp._packing import pack, size_choices
from ccld_dcp._prices import Floats, Pass, Price, Work, time_passes, totals
from ccld_dcp._rounds import plan_rounds
from ccld_dcp._trades import trade

# Planning stops within this share of a perfectly level step, as the cost model's own error is several times that. It
# stops sooner, but never further off than the second share, when one more draft would take longer than it could save.
_CLOSE_ENOUGH, _NEVER_FURTHER = 0.005, 0.02
_DRAFT_SECONDS_PER_SAMPLE = 2e-6
# With up to so many samples, each pass's fixed cost weighs enough for a draft in lockstep, which has few, to win.
_FEW_SAMPLES = 100
# The most drafts that are improved by trades. The best draft often does not end up best.
_FINALISTS = 3
# Planning may read no clock, so effort is counted: a search for a trade for each so many seconds of the step, which
# is about 0.5% of them, within these limits.
_STEP_SECONDS_PER_SEARCH = 0.1
_FEWEST_SEARCHES, _MOST_SEARCHES = 16, 200
# The slowest rank tries so many of the least busy ranks before it gives up.
_PARTNERS = 4

_Group = tuple[int, int]  # size and first rank


class _Draft(NamedTuple):
    passes: list[Pass]
    busy: Floats  # each rank's seconds


def plan_passes(work: Work, prices: dict[int, Price], world_size: int) -> list[Pass]:
    """The passes, in no particular order. With larger groups first no rank waits, so only each rank's sum counts."""
    drafts: list[_Draft] = []
    best, goal = np.inf, np.inf
    for level, sizes in size_choices(work, prices, world_size):
        hope = level + np.clip(len(sizes) * _DRAFT_SECONDS_PER_SAMPLE, level * _CLOSE_ENOUGH, level * _NEVER_FURTHER)
        goal = min(goal, hope)
        if hope < best:
            drafts.append(_timed(pack(work, sizes, prices, world_size), work, prices, world_size))
            best = min(best, drafts[-1].busy.max())
        if best <= goal:
            return min(drafts, key=_seconds).passes
    if len(work.tokens) <= _FEW_SAMPLES:
        in_rounds = [one for together in plan_rounds(work, prices, world_size) for one in together]
        drafts.append(_timed(in_rounds, work, prices, world_size))
    searches = int(np.clip(best / _STEP_SECONDS_PER_SEARCH, _FEWEST_SEARCHES, _MOST_SEARCHES))
    drafts.sort(key=_seconds)
    for place, draft in enumerate(drafts[:_FINALISTS]):
        drafts[place], searches = _improved(draft, work, prices, goal, searches)
        if not searches or _seconds(drafts[place]) <= goal:
            break
    return min(drafts, key=_seconds).passes


def _seconds(draft: _Draft) -> float:
    return float(draft.busy.max())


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
    """Trades between the slowest rank and others until none helps. Also returns the searches left."""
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
        failures = 0 if trade(passes, busy, work, prices) else failures + 1
        for group in groups:
            by_group[group] = [one for one in passes if one.rows and (one.size, one.first_rank) == group]
        searches -= 1
    return _Draft([one for passes in by_group.values() for one in passes], busy), searches
