"""Ranks that are late in turn, because their work differs from step to step. Nobody is at fault."""

import math
from typing import NamedTuple

import numpy as np

from ...schema.verdicts import Remedy, Severity, Verdict
from ...state.history import Stretch
from ...state.ranks import Communicator, Rank
from ..finding import Finding
from . import _overlap
from ._spending import stretches_in
from ._statistics import covering, lower_median, median, onset, spread
from ._view import Histories, View, beginning, latest, rows_of, usual_step

KEY = "turns"
# Long enough for a straggler to have been named first, and for a few ranks to have had their turn.
WINDOW_S, WINDOW_STRETCHES = 15.0, 12
_LEAST_COST = 0.05
# Of the slowest rank's computation. Jitter of a tenth gives less than this at any size.
_UNEVEN = 0.125
# The same spread of work puts the slowest of two or three ranks less far above their mean than the slowest of four.
_OF_FOUR = {2: 0.55, 3: 0.82}
# Ranks that wait for a core this much take turns whatever their work.
_MOST_QUEUEING = 0.3
# In a shorter step, the scheduler's own jitter looks like uneven work.
_LEAST_STEP_S = 0.03
_RANKS_CONSULTED = 8
_UNEVEN_S = Stretch._fields.index("uneven_s")


class _Known(NamedTuple):
    since: float
    anchor: str


class _Window(NamedTuple):
    communicator: Communicator
    stretches: int
    span_s: float
    mean: float  # of the share of time that even work would have saved


def find_turns(view: View) -> Finding | None:
    judged = view.comparable & (view.lengths >= WINDOW_STRETCHES)
    windows = filter(None, (_most_uneven(view, histories) for histories in view.histories(judged)))
    window = max(windows, key=lambda window: window.mean, default=None)
    return _uneven_work(view, window, 0.7 if KEY in view.memory else 1.0) if window else None


def _most_uneven(view: View, histories: Histories) -> _Window | None:
    cohort, communicators, rows = histories
    seconds = cohort.seconds.take(cohort.recent(rows, stretches_in(WINDOW_S)))
    uneven_s = np.minimum(cohort.stretches.recent(rows, stretches_in(WINDOW_S), _UNEVEN_S), seconds)
    spans_s = seconds.cumsum(axis=1)
    counts = np.maximum((spans_s[:, :-1] < WINDOW_S).sum(axis=1) + 1, WINDOW_STRETCHES)
    ends = np.arange(len(rows)), counts - 1
    means = np.where(counts <= view.lengths[communicators], uneven_s.cumsum(axis=1)[ends] / spans_s[ends], -np.inf)
    if means[place := means.argmax()] == -np.inf:
        return None
    communicator, count = view.job.communicator_table.views[communicators[place]], int(counts[place])
    return _Window(communicator, count, float(spans_s[place, count - 1]), float(means[place]))


def _known(view: View, window: _Window, level: float) -> _Known:
    if known := view.memory.get(KEY):
        return _Known(*known)
    stretches = latest(window.communicator)
    # Turns need not come in every stretch, so a few are taken together.
    shares = np.convolve(stretches.uneven_s / stretches.seconds, np.ones(3) / 3)[: len(stretches.seconds)]
    return _Known(*beginning(window.communicator, onset(shares, level)))


def _uneven_work(view: View, window: _Window, ease: float) -> Finding | None:
    communicator, count = window.communicator, window.stretches
    ease *= _OF_FOUR.get(communicator.size, 1)
    if window.mean < _LEAST_COST * ease:
        return None
    stretches, history = latest(communicator, count), communicator.history
    if stretches.seconds.sum() < _LEAST_STEP_S * stretches.steps.sum():
        return None
    shares = np.minimum(stretches.uneven_s / stretches.seconds, 1)
    idle = history.idle[-count:] / stretches.seconds[:, None]
    # It must be the rule, in both halves: hiccups are not, nor is a straggler that has recovered.
    usual = min(float(median(half)) for half in np.array_split(shares, 2))
    cost = waits = float(np.minimum(shares, 2 * usual).mean())
    if 0 < history.steppers[-count:].sum() < count * communicator.size:
        return None
    consulted = view.job.rank_table.at(view.ranks_in(communicator)[:_RANKS_CONSULTED])
    if _overlap.overlaps(consulted[0]):
        cost = min(cost, _shown_despite_overlap(view, window, consulted))
    # Waits for a core fall on ranks by chance, and make them about half as uneven as they are long.
    queueing = float(view.delays(rows_of(consulted), window.span_s)[1].mean())
    if queueing >= _MOST_QUEUEING:
        return None
    if min(cost, 1.25 * usual) - queueing / 2 < ease * max(_LEAST_COST, _UNEVEN * (idle.mean() + cost)):
        return None
    means = median(idle)
    if means.max() - means.mean() > 0.6 * waits:  # always the same rank
        return None
    known, slowest = _known(view, window, cost), len(set(idle.argmax(axis=1).tolist()))
    return Finding(
        verdict=Verdict.WORKLOAD_IMBALANCE,
        severity=Severity.INFO,
        remedy=Remedy.FIX_CODE,
        anchor=known.anchor,
        since=known.since,
        communicator=communicator.label,
        slowdown=round(cost, 3),
        memory={KEY: known},
        summary="The ranks' work differs from step to step, as with uneven sequence lengths, which costs "
        f"{cost:.0%} of step time. No rank is at fault.",
        evidence=(
            f"In the last {window.span_s:.0f} s, {slowest} of the {communicator.size} ranks of {communicator.label} "
            "were the slowest in turn.",
        ),
        path=(
            f"Do ranks wait for one another? Yes: even work would save {cost:.0%} of the time.",
            "Is it the same rank each time? No.",
            "Do garbage collections or a lack of cores explain it? No.",
        ),
        action="Even out the work of a step: pack or bucket samples by length, or let Data-Centric Parallel (DCP) "
        "choose each batch's parallelism. Drain nothing.",
    )


def _shown_despite_overlap(view: View, window: _Window, consulted: list[Rank]) -> float:
    """By the longest wait in a step; or by how steps vary, since each lasts as long as the slowest rank's work."""
    steps = [step for rank in consulted if (step := usual_step(rank, view.now - window.span_s))]
    history = window.communicator.history
    stretches = latest(window.communicator, covering(history.elapsed[:, 0], 2 * window.span_s))
    each_s = stretches.seconds / np.maximum(stretches.steps, 1)
    transfer = stretches.least_busy_s.sum() / stretches.operations.sum()
    longest = float(np.mean([(step.longest_operation_s - transfer) / step.clock_s for step in steps] or [0]))
    variation = spread(np.diff(each_s)) / math.sqrt(2) / lower_median(each_s) * math.sqrt(stretches.steps.mean())
    # The largest of n normal draws lies about 1.3 ln n of its own deviations above their mean.
    return max(longest, 1.3 * math.log(window.communicator.size) * variation)
