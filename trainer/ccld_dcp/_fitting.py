"""Turns measurements into the terms of a cost model."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike


def fit_terms(features: ArrayLike, seconds: ArrayLike, scales: ArrayLike) -> list[float]:
    """Least squares on errors relative to `scales`, with no term below 0: a negative one would reward more work."""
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
    """A pass's peak memory, by the tokens on a rank.

    The peak is the highest of several straight lines, one for each moment of the pass. So it lies below the chord
    between two measurements, and past the last it grows at most in proportion. Neither ever promises too much.
    """

    tokens: tuple[int, ...]  # rising
    sizes: tuple[int, ...]  # in bytes

    def bound(self, tokens: int) -> float:
        if tokens > self.tokens[-1]:
            return self.sizes[-1] * tokens / self.tokens[-1]
        return float(np.interp(tokens, self.tokens, self.sizes))


def capacities(plain: Peaks, recomputed: Peaks, shares: Sequence[float], budget: int, most: int) -> tuple[int, ...]:
    """The most tokens that fit, for each share of the way from recomputing no layer to recomputing all."""
    found = [0]
    for share in shares:
        low, high = found[-1], most
        while low < high:
            middle = (low + high + 1) // 2
            fits = (1 - share) * plain.bound(middle) + share * recomputed.bound(middle) <= budget
            low, high = (middle, high) if fits else (low, middle - 1)
        found.append(low)
    return tuple(found[1:])
