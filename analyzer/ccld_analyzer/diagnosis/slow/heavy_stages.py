"""The rule for a pipeline stage that has more work than the other stages, in every replica."""

import numpy as np

from ...schema.verdicts import Verdict
from ...state.columns import Column, marked
from ..finding import Finding, numbers
from ..wording import listed
from .measures.statistics import Shares, among_first, coverings, lower_median, middles, onset
from .measures.time_shares import timelines, windows_in
from .measures.view import Start, View
from .slowdown import advice, which_costs
from .uneven_steps import IMBALANCE_S, IMBALANCE_WINDOWS

KEY = "stage"
# Layers cannot be split, so stages always differ a little.
_HEAVIER = 1.15
_MIN_COST = 0.05
_RANKS_SAMPLED = 3


def find_heavy_stage(view: View) -> Finding | None:
    staged = [part for stages in view.stages if len(part := stages[view.pipeline_of[stages[:, 0]] >= 0])]
    if sum(map(len, staged)) < 2 or not all(loads := [_loads(view, stages) for stages in staged]):
        return None
    shares, lightest = (np.concatenate(parts) for parts in zip(*filter(None, loads), strict=True))
    relax, top, usual = view.relax(KEY, 0.7), shares.max(), lower_median(shares)
    cost = float(top - shares.mean())
    if top - usual < (_HEAVIER - 1) * relax * usual or cost < _MIN_COST * relax:
        return None
    labels, heaviest = view.stage_of[lightest], shares.argmax()
    heavy = marked(labels[shares > (top + usual) / 2], len(view.job.ranks))[view.stage_of]
    idle, seconds, lengths = timelines(view, lightest[[heaviest, (shares == usual).argmax()]])
    windows = onset((idle[0] - idle[1])[: lengths.min()][::-1], top - usual)
    suspects = sorted(view.job.rank_table.at(heavy), key=lambda rank: rank.number)
    since = view.now - float(seconds[0, :windows].sum())
    start = view.memory.get(KEY) or Start(since, f"stage:{suspects[0].operations}")
    replicas = "" if len(view.stage(lightest[heaviest])) == 1 else " in every replica"
    return advice(
        Verdict.WORKLOAD_IMBALANCE,
        start,
        cost,
        suspects=numbers(suspects),
        waiting=view.numbers(marked(labels, len(heavy))[view.stage_of] & ~heavy),
        memory={KEY: start},
        summary=f"The pipeline stage of {listed(suspects)} has more work than the rest{replicas}, {which_costs(cost)}.",
        evidence=(f"That stage computes for {top:.0%} of the time, and a typical stage for {usual:.0%}.",),
        path=(
            "Is a rank slower than the ranks that do the same work? No.",
            f"Does one stage compute longer than the others? Yes: {top / max(usual, 1e-3):.2f} times as long "
            f"(threshold: {_HEAVIER:.2f}).",
        ),
        action="Move layers off that stage (the first also runs the embedding, and the last the loss). Drain nothing.",
    )


def _loads(view: View, stages: Column) -> tuple[Shares, Column] | None:
    """Return, for each stage, the share of time that its least loaded rank computes, and that rank."""
    sampled = stages[:, :: max(stages.shape[1] // _RANKS_SAMPLED, 1)]
    idle, seconds, lengths = timelines(view, sampled.ravel(), windows_in(IMBALANCE_S))
    if lengths.min() < IMBALANCE_WINDOWS or (seconds * among_first(lengths, seconds)).sum(axis=1).min() < IMBALANCE_S:
        return None
    lower, upper = middles(idle, np.maximum(coverings(seconds, lengths, IMBALANCE_S), IMBALANCE_WINDOWS))
    shares = ((lower + upper) / 2).reshape(sampled.shape).astype(float)
    return shares.min(axis=1), sampled[np.arange(len(stages)), shares.argmin(axis=1)]
