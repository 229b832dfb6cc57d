"""A rank that has no peer, as in a pipeline with one replica, against its own past."""

from collections.abc import Iterator

import numpy as np

from ...state._job import Rank
from ._lateness import Lateness
from ._statistics import FEWEST_STRETCHES, LEAST_SHARE, Excess, Shares, excesses, lower_median, persists
from ._view import View, covering

# A change of batch moves the stages' loads a little apart, and no peer is there to show that.
_LEAST_SLOWER = 0.08
_BASELINE_READINGS = 6


def find_slowed_stages(view: View) -> list[Lateness]:
    pipelines: dict[int, list[Rank]] = {}
    for stage in view.stages if view.pipeline_of else ():
        if len(stage) == 1 and stage[0].number in view.pipeline_of:
            pipelines.setdefault(view.pipeline_of[stage[0].number], []).append(stage[0])
    return [late for ranks in pipelines.values() if len(ranks) > 1 for late in _slowed(view, ranks)]


def _slowed(view: View, ranks: list[Rank]) -> Iterator[Lateness]:
    known = [late for rank in ranks if (late := view.memory.get(("late", rank.number))) and late.baseline is not None]
    known = [late for late in known if len(late.baseline) == len(ranks) + 1]
    paces = [view.paces(rank) for rank in ranks]
    if not all(paces):
        return
    count = min(len(pace.steps) for pace in paces)
    steps, seconds = np.maximum(paces[0].steps[-count:], 1), paces[0].clock_s[-count:]
    # Seconds a step: each stage's computation, and then the whole.
    each_s = np.array([*((pace.idle_s / np.maximum(pace.steps, 1))[-count:] for pace in paces), seconds / steps]).T
    if not known and count < _BASELINE_READINGS // 2 + FEWEST_STRETCHES:
        return
    baseline = known[0].baseline if known else np.median(each_s[: min(_BASELINE_READINGS, count // 2)], axis=0)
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
    rank, grown = ranks[excess.column], np.median(ratios[-excess.stretches :], axis=0) - 1
    own, others, whole = grown[excess.column], lower_median(grown[excess.ordinary]), grown[-1]
    known: Lateness | None = view.memory.get(("late", rank.number))
    if not known and (own < _LEAST_SLOWER or abs(others) > own / 4 or whole < _LEAST_SLOWER / 2):
        return None
    span_s, step_s = float(seconds[-excess.stretches :].sum()), baseline[-1] * (1 + whole)
    usual = float(baseline[excess.column] / step_s)
    return Lateness(
        rank=rank,
        communicator=None,
        peers=[ranks[column] for column in excess.ordinary],
        excess=excess,
        cost=float(max(1 - (1 + others) / (1 + whole), LEAST_SHARE)),
        since=known.since if known else rank.vitals.paces[-1].at - span_s,
        anchor=known.anchor if known else f"step:{rank.steps - int(span_s / step_s)}:late",
        span_s=span_s,
        idle=(usual * float(1 + own), usual),
        certain=not rank.incomplete and all(one.unseen_at < view.now - span_s for one in rank.members.values()),
        baseline=baseline,
    )
