"""Makes draft plans for ranks that need not run in lockstep: each sample gets a parallel size, a group and a pass."""

from bisect import bisect_left
from collections.abc import Iterator
from heapq import heapify, heapreplace

import numpy as np
from numpy.typing import NDArray

from .prices import Floats, Integers, Pass, Price, Work

# The fraction of the step's time that one sample may take before it is split over more ranks. Splitting costs
# all-to-alls, but smaller pieces balance better. The best value depends on the step, so each is tried.
_LONGEST_SHARES = (1.0, 0.7, 0.5, 0.35, 0.25, 0.125)


def size_choices(work: Work, prices: dict[int, Price], world_size: int) -> Iterator[tuple[float, Integers]]:
    """Yield (step seconds if perfectly balanced, each sample's parallel size), the most promising choice first."""
    sizes, samples = np.array(list(prices)), np.arange(len(work.tokens))
    alone = np.stack([price.seconds(work) for price in prices.values()])
    spent = np.stack([price.rank_seconds(work) for price in prices.values()])
    quickest = alone.min(axis=0)
    ideal = max(spent.min(axis=0).sum() / world_size, quickest.max())

    def preferring(wanted: NDArray[np.bool_]) -> NDArray[np.bool_]:
        among = wanted[:, None] & (alone <= ideal)
        return np.asarray(np.where(among.any(axis=0), among, alone == quickest))

    def allowed() -> Iterator[NDArray[np.bool_]]:
        for share in _LONGEST_SHARES:
            yield alone <= np.maximum(share * ideal, quickest)
        # A size that does not divide the world size leaves some ranks unused, however cheap it is.
        yield preferring(world_size % sizes == 0)
        # If the fixed cost of a pass is high, short samples are cheaper in the passes of long ones.
        for least in sizes[1:]:
            yield preferring(sizes >= least)

    seen = set()
    for among in allowed():
        choice = np.where(among, spent, np.inf).argmin(axis=0)
        if (key := choice.tobytes()) not in seen:
            seen.add(key)
            yield max(spent[choice, samples].sum() / world_size, alone[choice, samples].max()), sizes[choice]


def pack(work: Work, sizes: Integers, prices: dict[int, Price], world_size: int) -> list[Pass]:
    """Pack samples into passes, largest size and longest sample first, each on the group that is free soonest."""
    busy = np.zeros(world_size)
    passes: list[Pass] = []
    for size in reversed(prices):
        rows = np.flatnonzero(sizes == size)
        if len(rows):
            passes += _pack_size(work, rows, prices[size], busy)
    return passes


def _pack_size(work: Work, rows: Integers, price: Price, busy: Floats) -> list[Pass]:
    """Pack the samples of one parallel size, and add their time to `busy`, which must be equal within each group."""
    size = price.size
    adds, fixed, room = price.split(work.take(rows))
    order = np.argsort(-adds, kind="stable")
    groups = len(busy) // size
    soonest = list(zip(busy[: groups * size : size].tolist(), range(groups), strict=True))
    heapify(soonest)
    # For each group: the free room of each of its passes, in increasing order, and the samples of those passes.
    gaps: list[list[int]] = [[] for _ in range(groups)]
    members: list[list[list[int]]] = [[] for _ in range(groups)]
    columns = (column[order].tolist() for column in (rows, work.tokens[rows] + price.sample_room, adds, fixed, room))
    for row, taken, seconds, opening, free in zip(*columns, strict=True):
        until, group = soonest[0]
        its_gaps, its_members = gaps[group], members[group]
        tightest = bisect_left(its_gaps, taken)
        if tightest < len(its_gaps):
            free, joined = its_gaps.pop(tightest), its_members.pop(tightest)
            joined.append(row)
        else:
            joined = [row]
            until += opening
        place = bisect_left(its_gaps, free - taken)
        its_gaps.insert(place, free - taken)
        its_members.insert(place, joined)
        heapreplace(soonest, (until + seconds, group))
    for until, group in soonest:
        busy[group * size : (group + 1) * size] = until
    return [Pass(size, group * size, joined) for group in range(groups) for joined in members[group]]
