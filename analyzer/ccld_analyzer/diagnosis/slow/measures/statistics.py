"""Fast, robust summaries of series of shares of time. One series is oldest first, with an entry for each window.

Functions that take many series at once expect each newest first, with a count of its valid entries.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Shares = NDArray[Any]
MIN_WINDOWS = 5  # fewer prove nothing
_SIGMAS_PER_MAD = 1.4826


def median(values: Any) -> Any:
    """Return the median along the first axis. This is several times faster than np.median."""
    ordered = np.sort(values, axis=0)
    return (ordered[(len(ordered) - 1) // 2] + ordered[len(ordered) // 2]) / 2


def lower_median(values: Shares) -> float:
    return float(np.sort(values)[(len(values) - 1) // 2])


def upper_quartile(values: Any) -> Any:
    return np.sort(values)[math.ceil(0.75 * (len(values) - 1))]


def lower_medians(values: Shares) -> Shares:
    """Return the lower medians along the last axis, which keeps a length of 1."""
    return np.sort(values)[..., (values.shape[-1] - 1) // 2, None]


def spread(values: Shares) -> float:
    return float(spreads(values - lower_median(values))[0])


def spreads(above_median: Shares) -> Shares:
    """Estimate standard deviations from distances to the median, so that outliers do not inflate them."""
    return _SIGMAS_PER_MAD * lower_medians(np.abs(above_median))


def among_first(counts: Shares, series: Shares) -> Shares:
    return np.asarray(np.arange(series.shape[1]) < counts[:, None])


def middles(series: Shares, counts: Shares) -> tuple[Shares, Shares]:
    """Return the lower and the upper median of the first `counts` entries of each series."""
    ordered, each = np.sort(np.where(among_first(counts, series), series, np.inf)), np.arange(len(series))
    return ordered[each, (counts - 1) // 2], ordered[each, counts // 2]


def covering(seconds: Shares, span_s: float) -> int:
    """Return how many of the last windows add up to about `span_s`."""
    return min(int(seconds[::-1].cumsum().searchsorted(span_s * 0.99)) + 1, len(seconds))


def coverings(seconds: Shares, lengths: Shares, span_s: float) -> Shares:
    return np.asarray(np.minimum((seconds.cumsum(axis=1) < span_s * 0.99).sum(axis=1) + 1, lengths))


def worst(scores: Shares, limit: int) -> NDArray[np.intp]:
    """Return the indices of the highest scores, highest first."""
    return np.argsort(-scores)[:limit]


def sample(values: Shares, limit: int) -> Shares:
    """Pick evenly spread values. A fixed stride is avoided, because it could pick the same GPU of every host."""
    return values if len(values) <= limit else values[np.arange(limit) * (len(values) - 1) // (limit - 1)]


def onset(series: Shares, level: float) -> int:
    """Return how many windows ago a series most likely rose from zero to `level`."""
    return int(np.cumsum(np.minimum(series[::-1], level) - level / 2).argmax()) + 1
