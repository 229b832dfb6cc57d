"""Tests on shares of time. A table has a row for each stretch, oldest first, and a column for each rank.

Where many series or tables are taken at once, each is newest first, and only its first so many values count.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Shares = NDArray[Any]

# Short windows find a large effect soon, and long ones a small effect at all.
_WINDOWS = np.array([5, 8, 12, 16, 24, 32, 48, 64, 96])
_WEIGHTS = ((np.arange(_WINDOWS[-1]) < _WINDOWS[:, None]) / _WINDOWS[:, None]).astype(np.float32)
FEWEST_STRETCHES, MOST_TESTED_STRETCHES = 5, int(_WINDOWS[-1])
LASTING_S = 4.0  # anything shorter is a hiccup
LEAST_SHARE = 0.025
# So 15% must last for 4 s, and 3% for 20 s: a small effect has more innocent causes that pass.
_LEAST_LOST_S = 0.6
# Normal noise passes a window's test of a job's ranks less than once in so many stretches, of which a day has 170,000.
_TRIES = 2e7
# Only to spare the full test, and below any threshold that it can have: standard errors in a window that is not
# clipped and in one that is, and deviations of the columns' means where there are enough to tell.
_SCREEN_ERRORS = 5.0, 2.5
_SCREEN_DEVIATIONS, _SCREEN_COLUMNS = 3.0, 16
# In a shorter window, a burst could be the majority, and the stretches that are on time its outliers.
_CLIPPED_FROM = 24
_MOST_ORDINARY = 64  # more add no precision
_MOST_CORRELATION = 0.8
_SIGMAS_PER_MAD = 1.4826
# The log of the odds that an effect has ended: above which it is no news, and above which it is over.
_FADING, _ENDED = 2.0, 14.0
_LEAST_NOISE = 0.005


class Excess(NamedTuple):
    """A column that lies above the others."""

    column: int
    stretches: int  # since it began
    share: float
    errors: float  # the share in standard errors when it was last tested, and what was needed
    needed: float
    ordinary: NDArray[np.intp]  # the columns that it was compared with


class Suspicion(NamedTuple):
    """A column that may lie above the others."""

    table: int
    column: int
    margin: float  # the share that it seems to have at least
    windows: int  # a bit for each that is worth the full test


_SUSPICION = np.dtype(list(zip(Suspicion._fields, (np.intp, np.intp, np.float64, np.intp), strict=True)))


def median(values: Any) -> Any:
    """Along the first axis, in a fraction of numpy's time."""
    ordered = np.sort(values, axis=0)
    return (ordered[(len(ordered) - 1) // 2] + ordered[len(ordered) // 2]) / 2


def lower_median(values: Shares) -> float:
    return float(np.sort(values)[(len(values) - 1) // 2])


def lower_medians(values: Shares) -> Shares:
    """Along the last axis, which is kept."""
    return np.sort(values)[..., (values.shape[-1] - 1) // 2, None]


def spread(values: Shares) -> float:
    return float(spreads(values - lower_median(values))[0])


def spreads(above_median: Shares) -> Shares:
    """Standard deviations that outliers do not inflate."""
    return _SIGMAS_PER_MAD * lower_medians(np.abs(above_median))


def among_first(counts: Shares, series: Shares) -> Shares:
    return np.asarray(np.arange(series.shape[1]) < counts[:, None])


def middles(series: Shares, counts: Shares) -> tuple[Shares, Shares]:
    """The lower and the upper median of each."""
    ordered, each = np.sort(np.where(among_first(counts, series), series, np.inf)), np.arange(len(series))
    return ordered[each, (counts - 1) // 2], ordered[each, counts // 2]


def covering(seconds: Shares, span_s: float) -> int:
    """How many of the last stretches make up about `span_s`."""
    return min(int(seconds[::-1].cumsum().searchsorted(span_s * 0.99)) + 1, len(seconds))


def coverings(seconds: Shares, lengths: Shares, span_s: float) -> Shares:
    return np.asarray(np.minimum((seconds.cumsum(axis=1) < span_s * 0.99).sum(axis=1) + 1, lengths))


def worst(scores: Shares, most: int) -> NDArray[np.intp]:
    """The places of the highest, highest first."""
    return np.argsort(-scores)[:most]


def sample(values: Shares, most: int) -> Shares:
    """From first to last, and not at a fixed stride, which could fall on the same GPU of each host."""
    return values if len(values) <= most else values[np.arange(most) * (len(values) - 1) // (most - 1)]


def onset(series: Shares, level: float) -> int:
    """For how many of the last stretches a series has most likely been at `level`, and no longer at zero."""
    return int(np.cumsum(np.minimum(series[::-1], level) - level / 2).argmax()) + 1


def suspicions(tables: Shares, seconds: Shares, lengths: Shares, scales: Shares) -> NDArray[np.void]:
    """Rows of Suspicion, in many tables of one width. `scales` lower the least share."""
    windows = _WINDOWS[: _WINDOWS.searchsorted(tables.shape[1], "right")]
    if not len(windows):
        return np.empty(0, _SUSPICION)
    tables, weights = tables[:, : windows[-1]], _WEIGHTS[: len(windows), : windows[-1]]
    means = weights @ tables
    above = means - lower_medians(means)
    least = scales[:, None] * np.maximum(LEAST_SHARE, _LEAST_LOST_S / seconds.cumsum(axis=1)[:, windows - 1])
    least[lengths[:, None] < windows] = np.inf
    if not (large := above >= least[..., None].astype(np.float32)).any():
        return np.empty(0, _SUSPICION)
    if (width := tables.shape[2]) >= _SCREEN_COLUMNS:
        large &= above >= _SCREEN_DEVIATIONS * spreads(above)
    which, columns = large.any(axis=1).nonzero()
    centred = tables[which, :, columns] - (tables @ np.full(width, 1 / width, np.float32))[which]
    variances = np.maximum(centred**2 @ weights.T - (centred @ weights.T) ** 2, 0)
    errors = np.where(windows < _CLIPPED_FROM, *_SCREEN_ERRORS) * np.sqrt(variances / windows)
    margins = np.where(large[which, :, columns], above[which, :, columns] - errors, -1)
    found = np.empty(len(which), _SUSPICION)
    found["table"], found["column"], found["margin"] = which, columns, margins.max(axis=1)
    found["windows"] = (margins >= 0) @ (1 << np.arange(len(windows)))
    return found[found["windows"] > 0]


def confirmed(table: Shares, seconds: Shares, suspicion: Suspicion, ranks: int, scale: float = 1.0) -> Excess | None:
    """It lies above most others beyond doubt, in a job of so many ranks."""
    counts = [count for place, count in enumerate(_WINDOWS.tolist()) if suspicion.windows >> place & 1]
    return next(filter(None, (_test(table, seconds, suspicion.column, n, ranks, scale) for n in counts[::-1])), None)


def excesses(table: Shares, seconds: Shares, ranks: int) -> Iterator[Excess]:
    found = suspicions(table[None, ::-1], seconds[None, ::-1], np.array([len(table)]), np.ones(1))
    return filter(None, (confirmed(table, seconds, Suspicion(*one), ranks) for one in found.tolist()))


def persists(table: Shares, earlier: Excess, stretches: int, scale: float = 1.0) -> Excess | None:
    """For an excess that began so many stretches ago. It stays until there is evidence that it has ended."""
    column, level = earlier.column, earlier.share
    stretches = min(max(stretches, FEWEST_STRETCHES), len(table))
    ordinary = _ordinary(table[-stretches:], column)
    series = _difference(table, column, ordinary)[-stretches:]
    odds, tail = _odds_of_end(series, level)
    if series.mean() < scale * LEAST_SHARE / 2 or (odds > _ENDED and series[-tail:].mean() < scale * LEAST_SHARE):
        return None
    share = series[-tail:].mean() if odds > _ENDED else _clipped(series).mean()
    return earlier._replace(stretches=tail if odds > _ENDED else stretches, share=float(share), ordinary=ordinary)


def _test(table: Shares, seconds: Shares, column: int, count: int, ranks: int, scale: float) -> Excess | None:
    ordinary = _ordinary(table[-count:], column)
    series = _difference(table, column, ordinary)
    tested = _clipped(series[-count:])
    mean, deviation = float(tested.mean()), max(float(tested.std(ddof=1)), _LEAST_NOISE)
    needed = _threshold(ranks * _TRIES / count, (count - 1) * min(len(ordinary), 3))
    least = scale * max(LEAST_SHARE, _LEAST_LOST_S / seconds[-count:].sum())
    if mean < max(least, needed * deviation / math.sqrt(count)):
        return None
    others = table[-count:, ordinary]
    noise, inflation = _noise(others - others.mean(axis=1, keepdims=True))
    if (errors := mean * math.sqrt(count) / inflation / max(deviation, noise)) < needed:
        return None
    stretches = onset(series, mean)
    share = float(_clipped(series[-stretches:]).mean())
    if stretches < FEWEST_STRETCHES or seconds[-stretches:].sum() < LASTING_S:
        return None
    if _odds_of_end(series[-stretches:], share)[0] > _FADING:
        return None
    return Excess(column, stretches, share, errors, needed, ordinary)


def _ordinary(window: Shares, column: int) -> NDArray[np.intp]:
    """The other columns that are nearer to the median than to this one. Neither slow ranks nor idle ones count."""
    means = window.mean(axis=0)
    distances = np.abs(means - lower_median(means))
    reach, distances[column] = distances[column] / 2, np.inf
    ordinary = np.flatnonzero(distances <= max(reach, distances.min()))
    return ordinary[:: math.ceil(len(ordinary) / _MOST_ORDINARY)]


def _difference(table: Shares, column: int, ordinary: NDArray[np.intp]) -> Shares:
    return np.asarray(table[:, column] - table[:, ordinary].mean(axis=1))


def _clipped(series: Shares) -> Shares:
    """So that one checkpoint neither makes an effect nor hides one."""
    if len(series) < _CLIPPED_FROM:
        return series
    ordered, tenth = np.sort(series), len(series) // 10
    middle, reach = ordered[len(series) // 2], 1.2 * (ordered[-1 - tenth] - ordered[tenth])  # three deviations
    return np.asarray(np.clip(series, middle - reach, middle + reach))


def _noise(residuals: Shares) -> tuple[float, float]:
    """Of ordinary columns: a stretch's noise, and by how much its lingering widens the error of a mean."""
    columns = residuals.shape[1]
    if columns < 2:
        return 0.0, 1.0
    centred = residuals - residuals.mean(axis=0)
    squares = np.maximum((centred**2).sum(axis=0), 1e-12)
    correlation = float(median((centred[1:] * centred[:-1]).sum(axis=0) / squares))
    correlation = min(max(correlation, 0), _MOST_CORRELATION)
    variance = float(median(squares)) / (len(centred) - 1) * (columns + 1) / (columns - 1)
    return math.sqrt(variance), math.sqrt((1 + correlation) / (1 - correlation))


def _threshold(tries: float, freedom: int) -> float:
    """Student's t with the tail of a normal deviate that grows with the tries, since some rank is always slowest."""
    deviate_squared = 2 * math.log(tries)
    return math.sqrt(freedom * math.expm1(deviate_squared * (freedom - 1.5) / (freedom - 1) ** 2))


def _odds_of_end(series: Shares, level: float) -> tuple[float, int]:
    """The log of the odds that the last stretches are back at zero, and how many they are."""
    # From steps between neighbours, of which a change of level makes only one.
    noise = max(float(np.abs(np.diff(series)).mean()) if len(series) > 1 else 0.0, level / 3, _LEAST_NOISE)
    odds = np.cumsum(level / 2 - np.maximum(series[::-1], -level / 2)) * level / noise**2
    return float(odds.max()), int(odds.argmax()) + 1
