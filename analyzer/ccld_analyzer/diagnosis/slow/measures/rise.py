"""Finds when a series rose to a lastingly higher level, and measures levels so that a few outliers do not matter."""

import math
from typing import NamedTuple

import numpy as np

from .excess import threshold
from .statistics import MIN_WINDOWS, Shares, median, onset

MIN_PAST = 3  # entries
_TRIMMED, _QUARTER = 0.1, 0.25  # of the entries, at each end
_MIN_NOISE = 0.005
_MAX_CORRELATION = 0.8
_LATELY, _MORE_TRIES_IF_LATELY = 24, 1e6


class Level(NamedTuple):
    mean: float
    error: float  # its standard error


class Rise(NamedTuple):
    entries: int  # since it happened
    before: float
    after: float


def level(series: Shares, trimmed: float = _TRIMMED) -> Level:
    """Return a series's trimmed mean. Its error is wider if neighbouring entries are alike."""
    cut = math.ceil(trimmed * len(series)) * (len(series) >= MIN_WINDOWS)
    kept = np.sort(series)[cut : len(series) - cut]
    residuals = np.minimum(np.maximum(series, kept[0]), kept[-1])
    residuals = residuals - residuals.mean()
    squares = max(float(residuals @ residuals), _MIN_NOISE**2 * len(series))
    correlation = min(max(float(residuals[1:] @ residuals[:-1]) / squares, 0), _MAX_CORRELATION)
    variance = squares / len(kept) / max(len(kept) - 1, 1) * (1 + correlation) / (1 - correlation)
    return Level(float(kept.mean()), math.sqrt(variance))


def find_rise(series: Shares, longest: int, minimum: float, tries: float) -> Rise | None:
    """Return the likeliest rise in the last `longest` entries, if it reaches `minimum` and chance does not explain it.

    Chance gives such a rise less than once in `tries`.
    """
    size = len(series)
    counts = np.arange(MIN_WINDOWS, min(longest, size - MIN_PAST) + 1)
    if not len(counts):
        return None
    # Mann and Whitney's statistic goes by the order of the values, so a checkpoint weighs no more than any high one.
    places = series.argsort().argsort() - (size - 1) / 2
    count = int(counts[(places[::-1].cumsum()[counts - 1] / np.sqrt(counts * (size - counts))).argmax()])
    # But it cannot tell a large rise from the entries just before it that were high by chance.
    usual = median(series[:-count])
    if (count := min(count, onset(series - usual, float(median(series[-count:]) - usual)))) < MIN_WINDOWS:
        return None
    after, lately = level(series[-count:]), series[-count - max(count, _LATELY) : -count]
    # The series may have been high before, and have fallen since. Its latest entries alone must then be far clearer.
    for past, odds in ((series[:-count], tries), (lately, tries * _MORE_TRIES_IF_LATELY)):
        before = level(past)
        # A few entries may agree by luck, so the shorter side's noise is taken to be no lower than the other's.
        noises = before.error * math.sqrt(len(past)), after.error * math.sqrt(count)
        error = math.hypot(
            (max(noises) if len(past) < count else noises[0]) / len(past) ** 0.5, max(noises) / count**0.5
        )
        if after.mean - before.mean >= max(minimum, threshold(odds, len(past) + count - 2) * error):
            return Rise(count, before.mean, after.mean)
    return None


def growth(before: Shares, after: Shares) -> Level:
    """Return the log of the ratio of two series' levels. The middle half of each counts, as a warm-up may be in it."""
    first, second = (level(np.log(np.maximum(part, 1e-9)), _QUARTER) for part in (before, after))
    return Level(second.mean - first.mean, math.hypot(first.error, second.error))
