"""Fits the cost model's time terms and memory capacities to the profiler's measurements."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import ArrayLike


def fit_terms(features: ArrayLike, seconds: ArrayLike, scales: ArrayLike) -> list[float]:
    """Fit least squares on errors relative to `scales`. No term is negative, since that would reward extra work."""
    weights = 1 / np.asarray(scales, dtype=np.float64)
    rows, wanted = np.asarray(features, dtype=np.float64) * weights[:, None], np.asarray(seconds) * weights
    norms = np.linalg.norm(rows, axis=0)
    terms, used = np.zeros(rows.shape[1]), np.flatnonzero(norms)
    while used.size:
        solution = np.linalg.lstsq(rows[:, used] / norms[used], wanted, rcond=1e-6)[0]
        if solution.min() >= 0:
            terms[used] = solution / norms[used]
            break
        used = np.delete(used, solution.argmin())
    return [float(term) for term in terms]


@dataclass(frozen=True)
class Peaks:
    """The measured peak memory of a pass at several token counts, which gives an upper bound at any other count.

    The peak is the maximum of several linear functions, one for each moment of the pass. So it lies below the chord
    between two measurements, and past the last measurement it grows at most in proportion to the tokens.
    """

    tokens: tuple[int, ...]  # on one rank, increasing
    sizes: tuple[int, ...]  # in bytes

    def bound(self, tokens: int) -> float:
        if tokens > self.tokens[-1]:
            return self.sizes[-1] * tokens / self.tokens[-1]
        return float(np.interp(tokens, self.tokens, self.sizes))


def capacities(
    plain: Peaks, recomputed: Peaks, shares: Sequence[float], budget: int, max_tokens: int
) -> tuple[int, ...]:
    """Return the max tokens that fit in `budget` bytes, for each fraction in `shares` of full recomputation."""

    def peak(share: float, tokens: int) -> float:
        return (1 - share) * plain.bound(tokens) + share * recomputed.bound(tokens)

    found = [0]
    for share in shares:
        found.append(bisect_right(range(max_tokens + 1), float(budget), lo=found[-1] + 1, key=partial(peak, share)) - 1)
    return tuple(found[1:])
