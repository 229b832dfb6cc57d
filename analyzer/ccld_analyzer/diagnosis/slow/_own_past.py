"""A rank that has no peer, as in a pipeline with one replica, against its own past."""

from collections.abc import Iterator

import numpy as np

from ...state.columns import Column
from ...state.ranks import Rank
from ...state.vitals import MAX_READINGS, Pace
from ._lateness import Lateness
from ._statistics import (
    FEWEST_STRETCHES,
    LEAST_SHARE,
    Excess,
    Shares,
    covering,
    excesses,
    lower_median,
    median,
    persists,
    worst,
)
from ._view import View, columns

# A change of batch moves the stages' loads a little apart, and no peer is there to show that.
_LEAST_SLOWER = 0.06
_BASELINE_READINGS = 6
_MOST_PIPELINES = 8  # in one review, besides those with a rank that is known to be late


def find_slowed_stages(view: View) -> list[Lateness]:
    alone = next((stages[:, 0] for stages in view.stages if stages.shape[1] == 1), None)
    if alone is None or not len(alone := alone[view.pipeline_of[alone] >= 0]):
        return []
    pipelines = (alone[view.pipeline_of[alone] == label] for label in _worst_pipelines(view, alone))
    ordered = (rows[view.job.rank_table.number[rows].argsort()] for rows in pipelines if len(rows) > 1)
    return [late for rows in ordered for late in _slowed(view, rows)]


def _worst_pipelines(view: View, ranks: Column) -> list[int]:
    """By how much longer one of these ranks has lately computed in a step than it has in all of its readings."""
    if len(ranks) > _MOST_PIPELINES:
        series = view.job.rank_table.paces
        parts = (columns(Pace, series.back(ranks) - series.back(ranks, n)) for n in (FEWEST_STRETCHES, MAX_READINGS))
        lately, ever = (part.idle_s / np.maximum(part.steps, 1) for part in parts)
        grown = lately / np.maximum(ever, 1e-9) * view.paced(ranks)
        ranks = np.append(ranks[worst(grown, _MOST_PIPELINES)], ranks[(view.known_late & ~view.postponed)[ranks]])
    return sorted(set(view.pipeline_of[ranks].tolist()))


def _slowed(view: View, rows: Column) -> Iterator[Lateness]:
    ranks = view.job.rank_table.at(rows)
    known = [late for rank in ranks if (late := view.memory.get(("late", rank.number))) and late.baseline is not None]
    known = [late for late in known if len(late.baseline) == len(ranks) + 1]
    paces, lengths = view.paces(rows, MAX_READINGS)
    if not (count := int(lengths.min())):
        return
    steps, seconds = np.maximum(paces.steps[:, :count], 1), paces.clock_s[0, :count]
    # Seconds a step: each stage's computation, and then the whole.
    each_s, seconds = np.vstack([paces.idle_s[:, :count] / steps, seconds / steps[0]]).T[::-1], seconds[::-1]
    if not known and count < _BASELINE_READINGS // 2 + FEWEST_STRETCHES:
        return
    baseline = known[0].baseline if known else median(each_s[: min(_BASELINE_READINGS, count // 2)])
    if baseline.min() <= 0 or each_s.min() <= 0:
        return
    ratios = each_s / baseline
    table = ratios[:, :-1] / ratios[:, :-1].max(axis=1, keepdims=True)
    found = {excess.column: excess for excess in excesses(table, seconds, len(view.job.ranks))}
    for late in known:
        column, stretches = ranks.index(late.rank), covering(seconds, view.now - late.since)
        if column not in found and (excess := persists(table, late.excess._replace(column=column), stretches)):
            found[column] = excess
    for excess in found.values():
        if lateness := _weigh(view, ranks, excess, ratios, baseline, seconds):
            yield lateness


def _weigh(
    view: View, ranks: list[Rank], excess: Excess, ratios: Shares, baseline: Shares, seconds: Shares
) -> Lateness | None:
    rank, grown = ranks[excess.column], median(ratios[-excess.stretches :]) - 1
    own, others, whole = grown[excess.column], lower_median(grown[excess.ordinary]), grown[-1]
    known: Lateness | None = view.memory.get(("late", rank.number))
    # Bubbles take up much of one stage's lateness, so the step grows by less than the stage does.
    cost = float(1 - (1 + others) / (1 + whole))
    # With few microbatches, the first stage's cost is lost in the noise. It matters if it has become the heaviest.
    loads = baseline[:-1] * (1 + grown[:-1])
    heaviest = loads[excess.column] >= (1 + LEAST_SHARE) * np.delete(loads, excess.column).max()
    if not known and (own < _LEAST_SLOWER or abs(others) > own / 4 or (cost < LEAST_SHARE and not heaviest)):
        return None
    span_s, step_s = float(seconds[-excess.stretches :].sum()), baseline[-1] * (1 + whole)
    usual = float(baseline[excess.column] / step_s)
    return Lateness(
        rank=rank,
        communicator=None,
        peers=[ranks[column] for column in excess.ordinary],
        excess=excess,
        cost=max(cost, LEAST_SHARE),
        since=known.since if known else rank.paces[-1].at - span_s,
        anchor=known.anchor if known else f"step:{rank.steps - int(span_s / step_s)}:late",
        span_s=span_s,
        weighed_at=view.now,
        idle=(usual * float(1 + own), usual),
        certain=not (rank.incomplete or rank.bypasses)
        and all(one.unseen_at < view.now - span_s for one in rank.members.values()),
        baseline=baseline,
    )
