"""`Costs` in the form that planning needs: for one step's samples, and for many candidate passes at once.

Every rank must arrive at the same plan, on whatever CPU it has. So planning uses stable sorts and the four basic
operations alone: `exp`, `pow` and matrix products round differently from one instruction set to the next.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ccld_dcp._costs import Costs, Grids, share_of_heads

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

# Tokens on a rank, at which a slope is read off `Costs.seconds`. Large, so that the fixed part does not blur it.
_PROBE_TOKENS = 1 << 20


class Work(NamedTuple):
    """Samples, or sums of samples, as far as their cost goes."""

    tokens: Integers
    attention: Floats  # seconds on one rank, with no layer recomputed
    attention_again: Floats  # on top of that, with every layer recomputed

    def take(self, rows: Integers | slice) -> "Work":
        return Work(self.tokens[rows], self.attention[rows], self.attention_again[rows])


class Pass(NamedTuple):
    """A placement in the making."""

    size: int
    first_rank: int
    rows: list[int]  # of the step's `Work`


@dataclass(frozen=True)
class Price:
    """The cost of a pass at one parallel size. A term named `again` is due in full when every layer is recomputed."""

    size: int
    fixed: float
    fixed_again: float
    token: float  # for each token that a rank holds
    token_again: float
    share_of_heads: float
    room: list[int]  # the most tokens over all ranks, by recomputed layers
    layers: int  # at least 1, to divide by
    thrifty: int  # the recomputed layers at which a full pass of short samples costs least for each token

    def recomputed(self, tokens: Integers) -> Integers:
        """The fewest layers that make room for so many tokens; one more than there are, if none do."""
        return np.searchsorted(self.room, tokens)

    def holds(self, tokens: Integers) -> NDArray[np.bool_]:
        """Whether so many tokens make a pass: none of its ranks may be left empty, and none may overflow."""
        return (tokens >= self.size) & (tokens <= self.room[-1])

    def seconds(self, work: Work) -> Floats:
        """The time of each element of `work` as a pass of its own; infinite where it cannot be one."""
        held = (work.tokens + (self.size - 1)) // self.size
        plain = self.fixed + self.token * held + self.share_of_heads * work.attention
        again = self.fixed_again + self.token_again * held + self.share_of_heads * work.attention_again
        return np.where(self.holds(work.tokens), plain + self.recomputed(work.tokens) / self.layers * again, np.inf)

    def seconds_of_one(self, tokens: int, attention: float, attention_again: float) -> float:
        """`seconds`, without numpy's cost for each call."""
        if not self.size <= tokens <= self.room[-1]:
            return math.inf
        held = -(-tokens // self.size)
        plain = self.fixed + self.token * held + self.share_of_heads * attention
        again = self.fixed_again + self.token_again * held + self.share_of_heads * attention_again
        return plain + bisect_left(self.room, tokens) / self.layers * again

    def split(self, work: Work) -> tuple[Floats, Floats, Integers]:
        """The seconds that each sample adds to a pass, and the fixed seconds and the room of one opened for it."""
        recomputed = np.clip(self.recomputed(work.tokens), self.thrifty, len(self.room) - 1)
        again = recomputed / self.layers
        adds = (self.token + again * self.token_again) / self.size * work.tokens
        adds += (work.attention + again * work.attention_again) * self.share_of_heads
        # What joins a long sample would be recomputed along with it, which costs more than it saves.
        room = np.maximum(work.tokens, self.room[self.thrifty])
        return adds, self.fixed + again * self.fixed_again, room

    def rank_seconds(self, work: Work) -> Floats:
        """What each sample costs all its ranks together, if others fill its pass and share the fixed cost."""
        adds, fixed, room = self.split(work)
        return np.where(self.holds(work.tokens), (adds + fixed * work.tokens / room) * self.size, np.inf)


def work_of(grids: Grids, costs: Costs) -> Work:
    """What each sample brings to a pass."""
    attention, again = np.zeros(len(grids)), np.zeros(len(grids))
    for mask, plain, recomputing in zip(
        costs.masks, costs.plain.pair_seconds, costs.recomputing.pair_seconds, strict=True
    ):
        pairs = mask.pairs(grids)
        attention += plain * pairs
        again += recomputing * pairs
    return Work(grids.prod(axis=1), attention, again)


def totals(work: Work, passes: list[Pass]) -> Work:
    """The sum of each pass's samples."""
    owners = np.repeat(np.arange(len(passes)), [len(one.rows) for one in passes])
    members = work.take(np.array([row for one in passes for row in one.rows], dtype=np.int64))
    tokens, attention, again = (np.bincount(owners, column, len(passes)).astype(np.float64) for column in members)
    return Work(tokens.astype(np.int64), attention, again)


def time_passes(prices: dict[int, Price], sizes: Integers, sums: Work) -> Floats:
    """The seconds of passes of mixed sizes. One with no tokens takes none."""
    seconds = np.zeros(len(sizes))
    for size, price in prices.items():
        rows = np.flatnonzero((sizes == size) & (sums.tokens > 0))
        if len(rows):
            seconds[rows] = price.seconds(sums.take(rows))
    return seconds


def prices_of(costs: Costs, world_size: int, work: Work) -> dict[int, Price]:
    """A price for each size that can run anything, smallest first."""
    again_per_token = float(np.median(work.attention_again / work.tokens))
    sizes = [size for size in costs.sizes(world_size) if costs.capacity[size][-1] > 0]
    return {size: _price(costs, size, again_per_token) for size in sizes}


def _price(costs: Costs, size: int, attention_again_per_token: float) -> Price:
    def line(recomputed: int) -> tuple[float, float]:
        no_pairs = [0.0] * len(costs.masks)
        at_zero = costs.seconds(0, no_pairs, size, recomputed)
        return at_zero, (costs.seconds(_PROBE_TOKENS * size, no_pairs, size, recomputed) - at_zero) / _PROBE_TOKENS

    (fixed, token), (fixed_in_full, token_in_full) = line(0), line(costs.layers)
    fixed_again, token_again = fixed_in_full - fixed, token_in_full - token
    share = share_of_heads(costs.heads, size)
    capacity, layers = costs.capacity[size], max(costs.layers, 1)
    each_again = token_again + attention_again_per_token * share * size
    _, thrifty = min(
        ((fixed + recomputed / layers * fixed_again) / held + recomputed / layers * each_again, recomputed)
        for recomputed, held in enumerate(capacity)
        if held
    )
    room = [held * size for held in capacity]
    return Price(size, fixed, fixed_again, token, token_again, share, room, layers, thrifty)
