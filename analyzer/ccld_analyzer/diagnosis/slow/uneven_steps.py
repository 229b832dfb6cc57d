"""The rule for work that differs from step to step, so that a different rank is the slowest each time."""

import math
from typing import NamedTuple

import numpy as np

from ...schema.verdicts import Verdict
from ...state.history import Window
from ...state.ranks import Communicator, Rank
from ..finding import Finding
from .measures import overlap
from .measures.statistics import covering, lower_median, median, onset, spread
from .measures.time_shares import windows_in
from .measures.view import Histories, Start, View, latest, rows_of, start_of, usual_step
from .slowdown import advice, which_costs

KEY = "turns"
# An imbalance must last long enough for a straggler to be named first, and for several ranks to be the slowest.
IMBALANCE_S, IMBALANCE_WINDOWS = 15.0, 12
_MIN_COST = 0.05
# The minimum cost, as a share of the slowest rank's computation. 10% jitter costs less at any job size.
_UNEVEN = 0.125
# With equal spread, the slowest of 2 or 3 ranks is closer to their mean than the slowest of 4, by these factors.
_OF_FOUR = {2: 0.55, 3: 0.82}
# Ranks that wait for a core this much are late in turn, whatever their work.
_MAX_QUEUEING = 0.3
# In a shorter step, the scheduler's own jitter looks like uneven work.
_MIN_STEP_S = 0.03
_RANKS_SAMPLED = 8
_UNEVEN_S = Window._fields.index("uneven_s")


class _Span(NamedTuple):
    """A communicator's last windows, and how uneven the work in them was."""

    communicator: Communicator
    windows: int
    span_s: float
    mean: float  # the share of time that even work would have saved


def find_uneven_steps(view: View) -> Finding | None:
    judged = view.comparable & (view.lengths >= IMBALANCE_WINDOWS)
    spans = filter(None, (_most_uneven(view, histories) for histories in view.histories(judged)))
    span = max(spans, key=lambda span: span.mean, default=None)
    return _uneven_work(view, span, view.relax(KEY, 0.7)) if span else None


def _most_uneven(view: View, histories: Histories) -> _Span | None:
    cohort, communicators, rows = histories
    seconds = cohort.seconds.take(cohort.recent(rows, windows_in(IMBALANCE_S)))
    uneven_s = np.minimum(cohort.windows.recent(rows, windows_in(IMBALANCE_S), _UNEVEN_S), seconds)
    spans_s = seconds.cumsum(axis=1)
    counts = np.maximum((spans_s[:, :-1] < IMBALANCE_S).sum(axis=1) + 1, IMBALANCE_WINDOWS)
    ends = np.arange(len(rows)), counts - 1
    means = np.where(counts <= view.lengths[communicators], uneven_s.cumsum(axis=1)[ends] / spans_s[ends], -np.inf)
    if means[place := means.argmax()] == -np.inf:
        return None
    communicator, count = view.job.communicator_table.views[communicators[place]], int(counts[place])
    return _Span(communicator, count, float(spans_s[place, count - 1]), float(means[place]))


def _start(communicator: Communicator, level: float) -> Start:
    windows = latest(communicator)
    # Not every window is uneven, so average a few together.
    shares = np.convolve(windows.uneven_s / windows.seconds, np.ones(3) / 3)[: len(windows.seconds)]
    return start_of(communicator, onset(shares, level))


def _uneven_work(view: View, span: _Span, relax: float) -> Finding | None:
    communicator, count = span.communicator, span.windows
    relax *= _OF_FOUR.get(communicator.size, 1)
    if span.mean < _MIN_COST * relax:
        return None
    windows, history = latest(communicator, count), communicator.history
    if windows.seconds.sum() < _MIN_STEP_S * windows.steps.sum():
        return None
    shares = np.minimum(windows.uneven_s / windows.seconds, 1)
    idle = history.idle[-count:] / windows.seconds[:, None]
    # The median must be high in both halves. That excludes hiccups, and a straggler that has recovered.
    usual = min(float(median(half)) for half in np.array_split(shares, 2))
    cost = waits = float(np.minimum(shares, 2 * usual).mean())
    if 0 < history.steppers[-count:].sum() < count * communicator.size:
        return None
    sampled = view.job.rank_table.at(view.ranks_in(communicator)[:_RANKS_SAMPLED])
    if overlap.overlapping(view, rows_of(sampled[:1])).item():
        cost = min(cost, _cost_under_overlap(view, span, sampled))
    # Waits for a core hit ranks at random, and cause an imbalance of about half their length.
    queueing = float(view.delays(rows_of(sampled), span.span_s)[1].mean())
    if queueing >= _MAX_QUEUEING:
        return None
    if min(cost, 1.25 * usual) - queueing / 2 < relax * max(_MIN_COST, _UNEVEN * (idle.mean() + cost)):
        return None
    means = median(idle)
    if means.max() - means.mean() > 0.6 * waits:  # always the same rank
        return None
    start, slowest = view.memory.get(KEY) or _start(communicator, cost), len(set(idle.argmax(axis=1).tolist()))
    return advice(
        Verdict.WORKLOAD_IMBALANCE,
        start,
        cost,
        communicator=communicator.label,
        memory={KEY: start},
        summary=f"The ranks' work differs from step to step, as with uneven sequence lengths, {which_costs(cost)}. "
        "No rank is at fault.",
        evidence=(
            f"In the last {span.span_s:.0f} s, {slowest} of the {communicator.size} ranks of {communicator.label} "
            "were each the slowest at some time.",
        ),
        path=(
            f"Do ranks wait for each other? Yes: equal work would save up to {cost:.0%} of the time.",
            "Is the same rank the slowest each time? No.",
            "Does garbage collection or a shortage of cores explain it? No.",
        ),
        action="Give all ranks equal work: pack or bucket samples by length, or let ccld's Data-Centric Parallel "
        "trainer (ccld_dcp) choose each batch's parallelism. Drain nothing.",
    )


def _cost_under_overlap(view: View, span: _Span, sampled: list[Rank]) -> float:
    """Estimate the cost under overlap, from each step's longest wait or from how much step time varies."""
    steps = [step for rank in sampled if (step := usual_step([rank], view.now - span.span_s))]
    history = span.communicator.history
    windows = latest(span.communicator, covering(history.elapsed[:, 0], 2 * span.span_s))
    each_s = windows.seconds / np.maximum(windows.steps, 1)
    transfer = windows.least_busy_s.sum() / windows.operations.sum()
    longest = float(np.mean([(step.longest_operation_s - transfer) / step.clock_s for step in steps] or [0]))
    variation = spread(np.diff(each_s)) / math.sqrt(2) / lower_median(each_s) * math.sqrt(windows.steps.mean())
    # The largest of n normal draws lies about 1.3 ln n of its own deviations above their mean.
    return max(longest, 1.3 * math.log(span.communicator.size) * variation)
