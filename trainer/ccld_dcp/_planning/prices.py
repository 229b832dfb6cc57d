"""The cost model in the form that the planner needs: vectorized over one step's samples and candidate passes.

Every rank must compute the same plan, whatever its CPU. So planning uses only stable sorts and the four basic
operations. `exp`, `pow` and matrix products round differently on different instruction sets.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .costs import Costs, Grids, share_of_heads

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

# The token count at which the cost per token is read from `Costs.seconds`. Large, so the fixed cost adds no error.
_PROBE_TOKENS = 1 << 20


class Work(NamedTuple):
    """The quantities that determine cost, as arrays with one element for each sample or each set of samples."""

    tokens: Integers
    samples: Integers
    attention: Floats  # seconds on one rank, with no layer recomputed; it includes the time of the samples' own fields
    attention_again: Floats  # the extra seconds with every layer recomputed

    def take(self, rows: Integers | slice) -> "Work":
        return Work(self.tokens[rows], self.samples[rows], self.attention[rows], self.attention_again[rows])


class Pass(NamedTuple):
    """A candidate forward and backward pass: a group of ranks and its samples. The chosen ones become `Placement`s."""

    size: int
    first_rank: int
    rows: list[int]  # the samples, as indices into the step's `Work`


@dataclass(frozen=True)
class Price:
    """The cost terms of a pass at one parallel size. An `_again` term is the extra cost of recomputing all layers."""

    size: int
    fixed: float
    fixed_again: float
    token: float  # for each token that a rank holds
    token_again: float
    share_of_heads: float
    room: list[int]  # max tokens over all ranks of the group, for each number of recomputed layers
    sample_room: int  # how much of `room` each sample after the first takes, besides its tokens
    layers: int  # at least 1, because it is a divisor
    cheapest: int  # the number of recomputed layers at which a full pass of short samples is cheapest per token

    def recomputed(self, work: Work) -> Integers:
        """Return the fewest layers to recompute so that `work` fits, or the layer count plus 1 if it never fits."""
        return np.searchsorted(self.room, work.tokens + (work.samples - 1) * self.sample_room)

    def holds(self, work: Work) -> NDArray[np.bool_]:
        """Return whether a pass can have this work: at least one token for each rank, and no more than fits."""
        return (work.tokens >= self.size) & (work.tokens + (work.samples - 1) * self.sample_room <= self.room[-1])

    def seconds(self, work: Work) -> Floats:
        """Return the time of each element of `work` as a separate pass, or infinity where that is impossible."""
        held = (work.tokens + (self.size - 1)) // self.size
        plain = self.fixed + self.token * held + self.share_of_heads * work.attention
        again = self.fixed_again + self.token_again * held + self.share_of_heads * work.attention_again
        return np.where(self.holds(work), plain + self.recomputed(work) / self.layers * again, np.inf)

    def seconds_of_one(self, tokens: int, samples: int, attention: float, attention_again: float) -> float:
        """Return the time of a single pass. This is `seconds` for scalars, without numpy's overhead on each call."""
        taken = tokens + (samples - 1) * self.sample_room
        if tokens < self.size or taken > self.room[-1]:
            return math.inf
        held = -(-tokens // self.size)
        plain = self.fixed + self.token * held + self.share_of_heads * attention
        again = self.fixed_again + self.token_again * held + self.share_of_heads * attention_again
        return plain + bisect_left(self.room, taken) / self.layers * again

    def split(self, work: Work) -> tuple[Floats, Floats, Integers]:
        """Return, by sample: the seconds it adds to a pass, a new pass's fixed seconds, and that pass's room.

        Each sample in the pass, the first included, takes its tokens plus `sample_room` of that room.
        """
        recomputed = np.clip(self.recomputed(work), self.cheapest, len(self.room) - 1)
        again = recomputed / self.layers
        adds = (self.token + again * self.token_again) / self.size * work.tokens
        adds += (work.attention + again * work.attention_again) * self.share_of_heads
        # Leave no room beside a long sample. Others would be recomputed with it, which costs more than it saves.
        room = np.maximum(work.tokens, self.room[self.cheapest]) + self.sample_room
        return adds, self.fixed + again * self.fixed_again, room

    def rank_seconds(self, work: Work) -> Floats:
        """Return each sample's time summed over its ranks, if other samples fill its pass and share the fixed cost."""
        adds, fixed, room = self.split(work)
        return np.where(self.holds(work), (adds + fixed * (work.tokens + self.sample_room) / room) * self.size, np.inf)


def work_of(grids: Grids, costs: Costs) -> Work:
    """Return each sample's tokens and attention time."""
    attention, again = (np.full(len(grids), float(rates.sample_seconds)) for rates in (costs.plain, costs.recomputing))
    for mask, plain, recomputing in zip(
        costs.masks, costs.plain.pair_seconds, costs.recomputing.pair_seconds, strict=True
    ):
        pairs = mask.pairs(grids)
        attention += plain * pairs
        again += recomputing * pairs
    return Work(grids.prod(axis=1), np.ones(len(grids), dtype=np.int64), attention, again)


def totals(work: Work, passes: list[Pass]) -> Work:
    """Return the work of each pass, summed over its samples."""
    owners = np.repeat(np.arange(len(passes)), [len(one.rows) for one in passes])
    members = work.take(np.array([row for one in passes for row in one.rows], dtype=np.int64))
    tokens, samples, *seconds = (np.bincount(owners, column, len(passes)).astype(np.float64) for column in members)
    return Work(tokens.astype(np.int64), samples.astype(np.int64), *seconds)


def time_passes(prices: dict[int, Price], sizes: Integers, sums: Work) -> Floats:
    """Return the time of each pass, given its parallel size and total work. An empty pass takes no time."""
    seconds = np.zeros(len(sizes))
    for size, price in prices.items():
        rows = np.flatnonzero((sizes == size) & (sums.tokens > 0))
        if len(rows):
            seconds[rows] = price.seconds(sums.take(rows))
    return seconds


def prices_of(costs: Costs, world_size: int, work: Work) -> dict[int, Price]:
    """Return the cost terms of each parallel size at which any tokens fit, smallest size first."""
    again_per_token = float(np.median(work.attention_again / work.tokens))
    sizes = [size for size in costs.sizes(world_size) if costs.capacity[size][-1] > 0]
    mean_tokens = int(work.tokens.sum()) / len(work.tokens)
    return {size: _price(costs, size, again_per_token, mean_tokens) for size in sizes}


def _price(costs: Costs, size: int, attention_again_per_token: float, mean_tokens: float) -> Price:
    def line(recomputed: int) -> tuple[float, float]:
        no_pairs = [0.0] * len(costs.masks)
        at_zero = costs.seconds(0, no_pairs, size, recomputed)
        return at_zero, (costs.seconds(_PROBE_TOKENS * size, no_pairs, size, recomputed) - at_zero) / _PROBE_TOKENS

    (fixed, token), (fixed_in_full, token_in_full) = line(0), line(costs.layers)
    fixed_again, token_again = fixed_in_full - fixed, token_in_full - token
    share = share_of_heads(costs.heads, size)
    capacity, layers = costs.capacity[size], max(costs.layers, 1)
    each_again = token_again + attention_again_per_token * share * size
    sample_room = costs.sample_tokens * size
    filled = mean_tokens / (mean_tokens + sample_room)  # the fraction of a full pass's room that is left for tokens
    _, cheapest = min(
        ((fixed + recomputed / layers * fixed_again) / (held * filled) + recomputed / layers * each_again, recomputed)
        for recomputed, held in enumerate(capacity)
        if held
    )
    room = [held * size for held in capacity]
    return Price(size, fixed, fixed_again, token, token_again, share, room, sample_room, layers, cheapest)
