"""The cost model: how much time and memory a forward and backward pass takes on a rank."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

# One row for each sample, with its extent along each axis. Text has one axis. Video has frames and tokens per frame.
Grids = NDArray[np.int64]


def share_of_heads(heads: int, size: int) -> float:
    """Return the largest fraction of the attention heads that one of `size` ranks gets. That rank sets the pace."""
    return -(-heads // size) / heads


@dataclass(frozen=True)
class Mask:
    """An attention mask: which tokens of the same sample each token attends to."""

    causal: bool = False
    window: int | None = None  # attend only to tokens nearer than this
    axis: int | None = None  # attend only along this axis of the sample's grid

    def pairs(self, grids: Grids) -> NDArray[np.float64]:
        """Count each sample's (query, key) pairs. They grow quadratically with length, then linearly past a window."""
        tokens = grids.prod(axis=1).astype(np.float64)
        length = tokens if self.axis is None else grids[:, self.axis].astype(np.float64)
        reach = length if self.window is None else np.minimum(length, self.window)
        backwards = reach * length - reach * (reach - 1) / 2
        pairs: NDArray[np.float64] = tokens / length * (backwards if self.causal else 2 * backwards - length)
        return pairs


@dataclass(frozen=True)
class Rates:
    """The terms of a pass's compute time: a fixed cost, and costs per token, per (query, key) pair and per sample."""

    pass_seconds: float
    token_seconds: float  # for each token that the rank holds
    pair_seconds: tuple[float, ...]  # for each pair under each of `Costs.masks`, over all heads
    sample_seconds: float = 0.0  # for each sample's own fields, such as a caption; a group shares it like attention


@dataclass(frozen=True)
class Exchange:
    """The time that all the all-to-alls of one pass take, forward and backward, at one parallel size."""

    pass_seconds: float
    token_seconds: float  # for each token that the rank holds


@dataclass(frozen=True)
class Costs:
    """The measured costs of one model on one type of device. All ranks hold equal costs, so they make equal plans."""

    layers: int  # the number of layers that can be recomputed; may be 0
    heads: int
    masks: tuple[Mask, ...]
    plain: Rates  # with no layer recomputed
    recomputing: Rates  # the extra time with every layer recomputed
    # Both are keyed by parallel size: 1, 2, 4 and so on, and perhaps the world size if that is not a power of two. A
    # group of size n is the ranks `range(k * n, (k + 1) * n)`.
    exchanges: Mapping[int, Exchange]
    capacity: Mapping[int, tuple[int, ...]]  # max tokens on a rank, with 0 to `layers` recomputed; never decreasing
    # The memory that a sample's own fields take, in tokens. `capacity` leaves room for one sample's. Every rank of a
    # group must have room for those of all the others, since the samples may all start in its part of the row.
    sample_tokens: int = 0

    def sizes(self, world_size: int) -> list[int]:
        """Return the parallel sizes that a job of `world_size` ranks can use, smallest first."""
        usable = (size for size in self.capacity if size in self.exchanges and size <= world_size)
        return sorted(size for size in usable if size == world_size or size.bit_count() == 1)

    def seconds(self, tokens: int, pairs: Sequence[float], size: int, recomputed: int, *, samples: int = 0) -> float:
        """Predict the time of one pass on `size` ranks, from its total tokens and its attended pairs for each mask."""
        held = -(-tokens // size)
        exchange = self.exchanges[size]
        exchanging = exchange.pass_seconds + exchange.token_seconds * held

        def computing(rates: Rates) -> float:
            attending = sum(each * count for each, count in zip(rates.pair_seconds, pairs, strict=True))
            attending += rates.sample_seconds * samples
            return rates.pass_seconds + rates.token_seconds * held + attending * share_of_heads(self.heads, size)

        # Recomputation repeats the forward all-to-alls, which are half of all the all-to-alls.
        again = recomputed / self.layers if recomputed else 0.0
        return computing(self.plain) + exchanging + again * (computing(self.recomputing) + exchanging / 2)
