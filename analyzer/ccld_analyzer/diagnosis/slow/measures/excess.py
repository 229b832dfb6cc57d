"""The significance test that finds which ranks lie above the others for longer than chance explains.

A table has a row for each window, oldest first, and a column for each rank. `screen` takes its tables newest first.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .statistics import MIN_WINDOWS, Shares, lower_median, lower_medians, median, onset, spreads

# How many windows each test covers. Short tests find a large effect quickly, and long tests find a small one.
_TEST_LENGTHS = np.array([5, 8, 12, 16, 24, 32, 48, 64, 96])
_WEIGHTS = ((np.arange(_TEST_LENGTHS[-1]) < _TEST_LENGTHS[:, None]) / _TEST_LENGTHS[:, None]).astype(np.float32)
MAX_TESTED_WINDOWS = int(_TEST_LENGTHS[-1])
LASTING_S = 4.0  # anything shorter is a hiccup
MIN_SHARE = 0.025
# The time that must be lost: 15% for 4 s, or 3% for 20 s. Small effects more often have harmless, passing causes.
_MIN_LOST_S = 0.6
# Normal noise passes a test of a job's ranks less than once in this many windows. A day has 170,000 windows.
_TRIES = 2e7
# A cheap screen comes before the full test, with lower thresholds: standard errors without and with clipping, and
# deviations among the columns' means if there are enough columns.
_SCREEN_ERRORS = 5.0, 2.5
_SCREEN_DEVIATIONS, _SCREEN_COLUMNS = 3.0, 16
# Shorter tests do not clip outliers: a burst could be the majority, and the normal windows would be clipped.
_CLIPPED_FROM = 24
_MAX_TYPICAL = 64  # more add no precision
_MAX_CORRELATION = 0.8
# The log odds that an effect has ended: above the first it is not reported, and above the second it is closed.
_FADING, _ENDED = 2.0, 14.0
_MIN_NOISE = 0.005


class Excess(NamedTuple):
    """A column whose values are significantly higher than those of the other columns."""

    column: int
    windows: int  # since it began
    share: float
    errors: float  # the share in standard errors at the last test; `needed` is that test's threshold
    needed: float
    typical: NDArray[np.intp]  # the columns that it was compared with
    span_s: float = 0.0  # the length of its windows


class Candidate(NamedTuple):
    """A column that passed the cheap screen, and so may be higher than the other columns."""

    table: int
    column: int
    margin: float  # a rough lower bound of its excess
    tests: int  # one bit for each test length that passed the screen


_CANDIDATE = np.dtype(list(zip(Candidate._fields, (np.intp, np.intp, np.float64, np.intp), strict=True)))


def screen(tables: Shares, seconds: Shares, lengths: Shares, scales: Shares) -> NDArray[np.void]:
    """Screen many tables of equal width, and return rows of Candidate. `scales` lower each table's minimum share."""
    sizes = _TEST_LENGTHS[: _TEST_LENGTHS.searchsorted(tables.shape[1], "right")]
    if not len(sizes):
        return np.empty(0, _CANDIDATE)
    tables, weights = tables[:, : sizes[-1]], _WEIGHTS[: len(sizes), : sizes[-1]]
    means = weights @ tables
    above = means - lower_medians(means)
    minimum = scales[:, None] * np.maximum(MIN_SHARE, _MIN_LOST_S / seconds.cumsum(axis=1)[:, sizes - 1])
    minimum[lengths[:, None] < sizes] = np.inf
    if not (large := above >= minimum[..., None].astype(np.float32)).any():
        return np.empty(0, _CANDIDATE)
    if (width := tables.shape[2]) >= _SCREEN_COLUMNS:
        large &= above >= _SCREEN_DEVIATIONS * spreads(above)
    which, columns = large.any(axis=1).nonzero()
    centred = tables[which, :, columns] - (tables @ np.full(width, 1 / width, np.float32))[which]
    variances = np.maximum(centred**2 @ weights.T - (centred @ weights.T) ** 2, 0)
    errors = np.where(sizes < _CLIPPED_FROM, *_SCREEN_ERRORS) * np.sqrt(variances / sizes)
    margins = np.where(large[which, :, columns], above[which, :, columns] - errors, -1)
    found = np.empty(len(which), _CANDIDATE)
    found["table"], found["column"], found["margin"] = which, columns, margins.max(axis=1)
    found["tests"] = (margins >= 0) @ (1 << np.arange(len(sizes)))
    return found[found["tests"] > 0]


def screen_one(table: Shares, seconds: Shares) -> NDArray[np.void]:
    """Screen one table that is oldest first, and return rows of Candidate."""
    newest_first = np.ascontiguousarray(table[None, ::-1])  # or numpy would multiply it without BLAS
    return screen(newest_first, seconds[None, ::-1], np.array([len(table)]), np.ones(1))


def excesses(
    table: Shares, seconds: Shares, ranks: int, candidates: Any, earlier: list[tuple[Excess, int]], scale: float = 1.0
) -> list[Excess]:
    """Return the candidates that pass the full test in a job of this many ranks, and the earlier excesses that go on.

    `candidates` are rows of Candidate. Each of `earlier` comes with the number of windows since it began.
    """
    found = {}
    for _, column, _, tests in candidates:
        counts = [count for place, count in enumerate(_TEST_LENGTHS.tolist()) if tests >> place & 1]
        if excess := next(filter(None, (_test(table, seconds, column, n, ranks, scale) for n in counts[::-1])), None):
            found[column] = excess
    for old, windows in earlier:
        if old.column not in found and (excess := _continued(table, old, windows, scale)):
            found[old.column] = excess
    return [excess._replace(span_s=float(seconds[-excess.windows :].sum())) for excess in found.values()]


def _continued(table: Shares, earlier: Excess, windows: int, scale: float) -> Excess | None:
    """Update an excess that began this many windows ago. Return None only on evidence that it has ended."""
    column, level = earlier.column, earlier.share
    windows = min(max(windows, MIN_WINDOWS), len(table))
    typical = _typical(table[-windows:], column)
    series = _difference(table, column, typical)[-windows:]
    odds, tail = _odds_of_end(series, level)
    if series.mean() < scale * MIN_SHARE / 2 or (odds > _ENDED and series[-tail:].mean() < scale * MIN_SHARE):
        return None
    share = series[-tail:].mean() if odds > _ENDED else _clipped(series).mean()
    return earlier._replace(windows=tail if odds > _ENDED else windows, share=float(share), typical=typical)


def _test(table: Shares, seconds: Shares, column: int, count: int, ranks: int, scale: float) -> Excess | None:
    typical = _typical(table[-count:], column)
    series = _difference(table, column, typical)
    tested = _clipped(series[-count:])
    mean, deviation = float(tested.mean()), max(float(tested.std(ddof=1)), _MIN_NOISE)
    needed = threshold(ranks * _TRIES / count, (count - 1) * min(len(typical), 3))
    minimum = scale * max(MIN_SHARE, _MIN_LOST_S / seconds[-count:].sum())
    if mean < max(minimum, needed * deviation / math.sqrt(count)):
        return None
    others = table[-count:, typical]
    noise, inflation = _noise(others - others.mean(axis=1, keepdims=True))
    if (errors := mean * math.sqrt(count) / inflation / max(deviation, noise)) < needed:
        return None
    windows = onset(series, mean)
    share = float(_clipped(series[-windows:]).mean())
    if windows < MIN_WINDOWS or seconds[-windows:].sum() < LASTING_S:
        return None
    if _odds_of_end(series[-windows:], share)[0] > _FADING:
        return None
    return Excess(column, windows, share, errors, needed, typical)


def _typical(recent: Shares, column: int) -> NDArray[np.intp]:
    """Return the columns to compare `column` with: those near the median, which excludes slow and idle ranks."""
    means = recent.mean(axis=0)
    distances = np.abs(means - lower_median(means))
    reach, distances[column] = distances[column] / 2, np.inf
    typical = np.flatnonzero(distances <= max(reach, distances.min()))
    return typical[:: math.ceil(len(typical) / _MAX_TYPICAL)]


def _difference(table: Shares, column: int, typical: NDArray[np.intp]) -> Shares:
    return np.asarray(table[:, column] - table[:, typical].mean(axis=1))


def _clipped(series: Shares) -> Shares:
    """Clip a series's outliers, so that one checkpoint neither creates nor hides an effect."""
    if len(series) < _CLIPPED_FROM:
        return series
    ordered, tenth = np.sort(series), len(series) // 10
    middle, reach = ordered[len(series) // 2], 1.2 * (ordered[-1 - tenth] - ordered[tenth])  # three deviations
    return np.asarray(np.clip(series, middle - reach, middle + reach))


def _noise(residuals: Shares) -> tuple[float, float]:
    """Return the noise of one window, and the factor by which autocorrelation widens the error of a mean."""
    columns = residuals.shape[1]
    if columns < 2:
        return 0.0, 1.0
    centred = residuals - residuals.mean(axis=0)
    squares = np.maximum((centred**2).sum(axis=0), 1e-12)
    correlation = float(median((centred[1:] * centred[:-1]).sum(axis=0) / squares))
    correlation = min(max(correlation, 0), _MAX_CORRELATION)
    variance = float(median(squares)) / (len(centred) - 1) * (columns + 1) / (columns - 1)
    return math.sqrt(variance), math.sqrt((1 + correlation) / (1 - correlation))


def threshold(tries: float, freedom: int) -> float:
    """Return the Student's t that chance exceeds less than once in `tries`. Some rank is always the slowest."""
    deviate_squared = 2 * math.log(tries)
    return math.sqrt(freedom * math.expm1(deviate_squared * (freedom - 1.5) / (freedom - 1) ** 2))


def _odds_of_end(series: Shares, level: float) -> tuple[float, int]:
    """Return the log odds that a series has dropped from `level` back to zero, and how many windows ago it did."""
    # Noise is estimated from differences between neighbours, because a change of level affects only one of them.
    noise = max(float(np.abs(np.diff(series)).mean()) if len(series) > 1 else 0.0, level / 3, _MIN_NOISE)
    odds = np.cumsum(level / 2 - np.maximum(series[::-1], -level / 2)) * level / noise**2
    return float(odds.max()), int(odds.argmax()) + 1
