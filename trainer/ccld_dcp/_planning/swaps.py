"""One move of the planner's local search: the swap of samples between two passes that helps the slowest rank most."""

import numpy as np

from .prices import Floats, Pass, Price, Work, time_passes, totals

# The max samples that one search considers. Its time grows with the square of this number.
_MAX_SAMPLES = 64
# The value of a second saved on the average rank, relative to one on the slowest rank. Later swaps can use that slack.
_SLACK_WEIGHT = 0.5
# A gain below this fraction of the step is rounding error, or not worth a search.
_MIN_GAIN = 1e-5


def swap(passes: list[Pass], busy: Floats, work: Work, prices: dict[int, Price]) -> bool:
    """Apply the best swap between two of `passes` (sorted by size), update `busy`, and return whether any helped.

    Each side gives one sample, all its samples or none. So a swap may also move a sample, change its parallel size,
    open a new pass, or merge two passes at the cost of more recomputation.
    """
    stride = -(-sum(len(one.rows) for one in passes) // _MAX_SAMPLES)
    singles = [(index, [row]) for index, one in enumerate(passes) for row in one.rows][::stride]
    wholes = [(index, one.rows) for index, one in enumerate(passes) if len(one.rows) > 1][::stride]
    offers = sorted(singles + wholes + [(index, []) for index in range(len(passes))], key=lambda offer: offer[0])
    owners = np.array([index for index, _ in offers])
    sizes = np.array([one.size for one in passes])
    sums = totals(work, passes)
    given = totals(work, [Pass(0, 0, rows) for _, rows in offers])
    kept = [held[owners] - part for held, part in zip(sums, given, strict=True)]

    # change[i, j] is the time added to the pass of offer i, if it gives offer i away and takes offer j.
    change = np.empty((len(offers), len(offers)))
    for size, price in prices.items():
        start, end = np.searchsorted(sizes[owners], (size, size + 1))
        after = Work(*(own[start:end, None] + other for own, other in zip(kept, given, strict=True)))
        change[start:end] = np.where(after.tokens == 0, 0, price.seconds(after))
    change -= time_passes(prices, sizes, sums)[owners, None]
    possible = np.isfinite(change) & (owners[:, None] != owners)
    possible &= possible.T
    change[~possible] = 0

    alone, shared = _busiest(passes, busy)
    pairs = np.ix_(owners, owners)
    one_side = alone[pairs] + change
    peak = np.maximum(np.maximum(one_side, one_side.T), shared[pairs] + change + change.T)
    slowest = int(busy.argmax())
    with_slowest = np.array([0 <= slowest - one.first_rank < one.size for one in passes])[owners]
    peak = np.maximum(peak, np.where(with_slowest[:, None] | with_slowest, 0, busy[slowest]))
    spent = change * sizes[owners, None]
    gain = busy[slowest] - peak - _SLACK_WEIGHT * (spent + spent.T) / len(busy)
    gain[~possible | (peak > busy[slowest])] = 0
    first, second = divmod(int(gain.argmax()), len(offers))
    if gain[first, second] <= _MIN_GAIN * busy[slowest]:
        return False
    swapped = {}
    for giver, taker in (first, second), (second, first):
        (index, out), (_, into) = offers[giver], offers[taker]
        size, first_rank, rows = passes[index]
        leaving = set(out)
        swapped[index] = Pass(size, first_rank, [row for row in rows if row not in leaving] + into)
        busy[first_rank : first_rank + size] += change[giver, taker]
    for index, one in swapped.items():
        passes[index] = one
    return True


def _busiest(passes: list[Pass], busy: Floats) -> tuple[Floats, Floats]:
    """For each pair of passes, return the max seconds among ranks that run only the first, and ranks that run both."""
    groups = sorted({(one.size, one.first_rank) for one in passes})
    ranks = np.arange(len(busy))
    member = np.array([(ranks >= first_rank) & (ranks < first_rank + size) for size, first_rank in groups])
    alone = np.where(member[:, None] & ~member, busy, -np.inf).max(axis=2)
    shared = np.where(member[:, None] & member, busy, -np.inf).max(axis=2)
    group_of = [groups.index((one.size, one.first_rank)) for one in passes]
    return alone[np.ix_(group_of, group_of)], shared[np.ix_(group_of, group_of)]
