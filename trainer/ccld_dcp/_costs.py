"""What a forward and backward pass costs a rank, in time and in memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

# A row for each sample: its extent along each axis. Text has one axis; video has frames, and tokens in a frame.
Grids = NDArray[np.int64]


def share_of_heads(heads: int, size: int) -> float:
    """That of the member with the most, which sets a group's pace in attention."""
    return -(-heads // size) / heads


@dataclass(frozen=True)
class Mask:
    """Which tokens of its own sample a token attends to."""

    causal: bool = False
    window: int | None = None  # only tokens nearer than this
    axis: int | None = None  # only tokens that differ along this axis of the sample's grid alone

    def pairs(self, grids: Grids) -> NDArray[np.float64]:
        """How many (query, key) pairs each sample has: quadratic in its length, and linear past the window."""
        tokens = grids.prod(axis=1).astype(np.float64)
        length = tokens if self.axis is None else grids[:, self.axis].astype(np.float64)
        reach = length if self.window is None else np.minimum(length, self.window)
        backwards = reach * length - reach * (reach - 1) / 2
        pairs: NDArray[np.float64] = tokens / length * (backwards if self.causal else 2 * backwards - length)
        return pairs


@dataclass(frozen=True)
class Rates:
    """Time as a sum of terms."""

    pass_seconds: float
    token_seconds: float  # for each token that the rank holds
    pair_seconds: tuple[float, ...]  # for each pair under each of `Costs.masks`, over all heads


@dataclass(frozen=True)
class Exchange:
    """The time of all of a pass's all-to-alls, forward and backward, at one parallel size."""

    pass_seconds: float
    token_seconds: float  # for each token that the rank holds


@dataclass(frozen=True)
class Costs:
    """One model on one kind of device. Every rank holds the same one, and so makes the same plans."""

    layers: int  # the blocks that can be recomputed; may be 0
    heads: int
    masks: tuple[Mask, ...]
    plain: Rates  # with no layer recomputed
    recomputing: Rates  # on top of that, with every layer recomputed
    # Both by parallel size. The sizes are 1, 2, 4 and so on, and perhaps the whole world where that is no power of two.
    # A group of size n is `range(k * n, (k + 1) * n)`.
    exchanges: Mapping[int, Exchange]
    capacity: Mapping[int, tuple[int, ...]]  # the most tokens on a rank, with 0 to `layers` recomputed; never falling

    def sizes(self, world_size: int) -> list[int]:
        """The parallel sizes that a world of so many ranks can use, smallest first."""
        usable = (size for size in self.capacity if size in self.exchanges and size <= world_size)
        return sorted(size for size in usable if size == world_size or size.bit_count() == 1)

    def seconds(self, tokens: int, pairs: Sequence[float], size: int, recomputed: int) -> float:
        """How long `size` ranks take for samples with so many tokens in all, and so many pairs under each mask."""
        held = -(-tokens // size)
        exchange = self.exchanges[size]
        exchanging = exchange.pass_seconds + exchange.token_seconds * held

        def computing(rates: Rates) -> float:
            attending = sum(each * count for each, count in zip(rates.pair_seconds, pairs, strict=True))
            return rates.pass_seconds + rates.token_seconds * held + attending * share_of_heads(self.heads, size)

        # Recomputation repeats the forward exchanges, which are half of them.
        again = recomputed / self.layers if recomputed else 0.0
        return computing(self.plain) + exchanging + again * (computing(self.recomputing) + exchanging / 2)
