"""The rule for a rank with no peer, as in a pipeline with one replica. It is compared with its own past."""

import math
from collections.abc import Iterator

import numpy as np

from ...state.columns import Column
from ...state.ranks import Rank
from ...state.vitals import MAX_READINGS, Pace
from .measures.excess import MIN_SHARE, Excess, excesses, screen_one
from .measures.lateness import Lateness, open_lateness, start_by_steps
from .measures.statistics import MIN_WINDOWS, Shares, covering, lower_median, median, spread, worst
from .measures.view import View, columns

# A change of batch shifts the stages' loads a little, and there is no peer to show that.
_MIN_SLOWER = 0.06
_BASELINE_READINGS = 6
# Their median may be low by luck. Five of its standard errors are this many deviations of one reading.
_BASELINE_DEVIATIONS = 2.5
_MAX_PIPELINES = 8  # per review, besides those with a rank that is known to be late


def find_slower_than_before(view: View) -> list[Lateness]:
    alone = next((stages[:, 0] for stages in view.stages if stages.shape[1] == 1), None)
    if alone is None or not len(alone := alone[view.pipeline_of[alone] >= 0]):
        return []
    pipelines = (alone[view.pipeline_of[alone] == label] for label in _worst_pipelines(view, alone))
    ordered = (rows[view.job.rank_table.number[rows].argsort()] for rows in pipelines if len(rows) > 1)
    return [late for rows in ordered for late in _slowed(view, rows)]


def _worst_pipelines(view: View, ranks: Column) -> list[int]:
    """Return the labels of the pipelines in which a rank's compute time per step has recently grown the most."""
    if len(ranks) > _MAX_PIPELINES:
        series = view.job.rank_table.paces
        parts = (columns(Pace, series.back(ranks) - series.back(ranks, n)) for n in (MIN_WINDOWS, MAX_READINGS))
        recent, ever = (part.idle_s / np.maximum(part.steps, 1) for part in parts)
        grown = recent / np.maximum(ever, 1e-9) * view.paced(ranks)
        ranks = np.append(ranks[worst(grown, _MAX_PIPELINES)], ranks[(view.known_late & ~view.postponed)[ranks]])
    return sorted(set(view.pipeline_of[ranks].tolist()))


def _slowed(view: View, rows: Column) -> Iterator[Lateness]:
    ranks = view.job.rank_table.at(rows)
    known = [late for rank in ranks if (late := open_lateness(view, rank))]
    known = [late for late in known if late.baseline is not None and len(late.baseline) == len(ranks) + 1]
    paces, lengths = view.paces(rows, MAX_READINGS)
    if not (count := int(lengths.min())):
        return
    steps, seconds = np.maximum(paces.steps[:, :count], 1), paces.clock_s[0, :count]
    # Seconds per step: a column for each stage's computation, and a last one for the whole step.
    each_s, seconds = np.vstack([paces.idle_s[:, :count] / steps, seconds / steps[0]]).T[::-1], seconds[::-1]
    if not known and count < _BASELINE_READINGS // 2 + MIN_WINDOWS:
        return
    baseline = known[0].baseline if known else median(each_s[: min(_BASELINE_READINGS, count // 2)])
    if baseline is None or baseline.min() <= 0 or each_s.min() <= 0:
        return
    ratios = each_s / baseline
    table = ratios[:, :-1] / ratios[:, :-1].max(axis=1, keepdims=True)
    earlier = [
        (late.excess._replace(column=ranks.index(late.rank)), covering(seconds, view.now - late.start.since))
        for late in known
    ]
    for excess in excesses(table, seconds, len(view.job.ranks), screen_one(table, seconds).tolist(), earlier):
        yield from filter(None, [_assess(view, ranks, excess, ratios, baseline)])


def _assess(view: View, ranks: list[Rank], excess: Excess, ratios: Shares, baseline: Shares) -> Lateness | None:
    rank, grown = ranks[excess.column], median(ratios[-excess.windows :]) - 1
    own, others, whole = grown[excess.column], lower_median(grown[excess.typical]), grown[-1]
    known = open_lateness(view, rank)
    # Pipeline bubbles absorb much of one stage's lateness, so the step grows by less than the stage does.
    cost = float(1 - (1 + others) / (1 + whole))
    # With few microbatches, noise hides the first stage's cost. It still counts if it has become the heaviest stage.
    loads = baseline[:-1] * (1 + grown[:-1])
    heaviest = loads[excess.column] >= (1 + MIN_SHARE) * np.delete(loads, excess.column).max()
    noise = spread(np.diff(ratios[:, excess.column])) / math.sqrt(2)
    least = max(_MIN_SLOWER, _BASELINE_DEVIATIONS * noise)
    if not known and (own < least or abs(others) > own / 4 or (cost < MIN_SHARE and not heaviest)):
        return None
    span_s, step_s = excess.span_s, baseline[-1] * (1 + whole)
    usual = float(baseline[excess.column] / step_s)
    return Lateness(
        rank=rank,
        peers=[ranks[column] for column in excess.typical],
        excess=excess,
        cost=max(cost, MIN_SHARE),
        start=known.start if known else start_by_steps(rank, span_s, step_s),
        assessed_at=view.now,
        idle=(usual * float(1 + own), usual),
        certain=not (rank.incomplete or rank.bypasses)
        and all(one.unseen_at < view.now - span_s for one in rank.members.values()),
        baseline=baseline,
    )
