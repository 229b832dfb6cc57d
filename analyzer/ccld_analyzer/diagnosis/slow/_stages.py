"""Work that is uneven by design: a pipeline stage that is heavier in every replica, or ranks with more to do."""

import numpy as np

from ...schema.verdicts import Remedy, Severity, Verdict
from ...state.columns import Column, marked
from ..finding import Finding, numbers
from ..wording import listed
from ._lateness import Lateness
from ._spending import stretches_in, timelines
from ._statistics import Shares, among_first, coverings, lower_median, middles, onset
from ._turns import WINDOW_S, WINDOW_STRETCHES
from ._view import View

KEY = "stage"
# Layers come whole, so stages always differ a little.
_HEAVIER = 1.15
_LEAST_COST = 0.05
_RANKS_CONSULTED = 3


def find_heavy_stage(view: View) -> Finding | None:
    staged = [part for stages in view.stages if len(part := stages[view.pipeline_of[stages[:, 0]] >= 0])]
    if sum(map(len, staged)) < 2 or not all(loads := [_loads(view, stages) for stages in staged]):
        return None
    shares, speakers = (np.concatenate(parts) for parts in zip(*filter(None, loads), strict=True))
    known = view.memory.get(KEY)
    ease, top, usual = 0.7 if known else 1.0, shares.max(), lower_median(shares)
    cost = float(top - shares.mean())
    if top - usual < (_HEAVIER - 1) * ease * usual or cost < _LEAST_COST * ease:
        return None
    labels, heaviest = view.stage_of[speakers], shares.argmax()
    heavy = marked(labels[shares > (top + usual) / 2], len(view.job.ranks))[view.stage_of]
    idle, seconds, lengths = timelines(view, speakers[[heaviest, (shares == usual).argmax()]])
    stretches = onset((idle[0] - idle[1])[: lengths.min()][::-1], top - usual)
    suspects = sorted(view.job.rank_table.at(heavy), key=lambda rank: rank.number)
    since, anchor = known or (view.now - float(seconds[0, :stretches].sum()), f"stage:{suspects[0].operations}")
    replicas = "" if len(view.stage(speakers[heaviest])) == 1 else " in every replica"
    return Finding(
        verdict=Verdict.WORKLOAD_IMBALANCE,
        severity=Severity.INFO,
        remedy=Remedy.FIX_CODE,
        anchor=anchor,
        since=since,
        suspects=numbers(suspects),
        waiting=view.numbers(marked(labels, len(heavy))[view.stage_of] & ~heavy),
        slowdown=round(cost, 3),
        memory={KEY: (since, anchor)},
        summary=f"The pipeline stage of {listed(suspects)} is heavier than the others{replicas}, which costs "
        f"{cost:.0%} of step time.",
        evidence=(f"It computes for {top:.0%} of the time, and a typical stage for {usual:.0%}.",),
        path=(
            "Is a rank slower than those that do the same work? No.",
            f"Does one stage compute for longer than the others? Yes: {top / max(usual, 1e-3):.2f} times "
            f"(from {_HEAVIER:.2f}).",
        ),
        action="Move layers off that stage: the first also has the embedding, and the last the loss. Drain nothing.",
    )


def _loads(view: View, stages: Column) -> tuple[Shares, Column] | None:
    """For each, the share of time that even its least loaded rank computes for, and that rank."""
    consulted = stages[:, :: max(stages.shape[1] // _RANKS_CONSULTED, 1)]
    idle, seconds, lengths = timelines(view, consulted.ravel(), stretches_in(WINDOW_S))
    if lengths.min() < WINDOW_STRETCHES or (seconds * among_first(lengths, seconds)).sum(axis=1).min() < WINDOW_S:
        return None
    lower, upper = middles(idle, np.maximum(coverings(seconds, lengths, WINDOW_S), WINDOW_STRETCHES))
    shares = ((lower + upper) / 2).reshape(consulted.shape).astype(float)
    return shares.min(axis=1), consulted[np.arange(len(stages)), shares.argmin(axis=1)]


def uneven_ranks(view: View, late: list[Lateness]) -> Finding | None:
    """For ranks that are lastingly late, and too many or too little apart from the rest for a fault to be likely."""
    worst = max(late, key=lambda one: one.cost, default=None)
    if worst is None or worst.cost < (_HEAVIER - 1) * worst.idle[1] * (0.7 if worst.key in view.memory else 1):
        return None
    ranks = [one.rank for one in late]
    return Finding(
        verdict=Verdict.WORKLOAD_IMBALANCE,
        severity=Severity.INFO,
        remedy=Remedy.INVESTIGATE,
        anchor=worst.anchor,
        since=worst.since,
        suspects=numbers(ranks),
        communicator=worst.communicator.label if worst.communicator else None,
        slowdown=round(worst.cost, 3),
        memory={one.key: one for one in late},
        summary=f"{listed(ranks).capitalize()} compute{'s' * (len(ranks) == 1)} for longer than others, which costs "
        f"{worst.cost:.0%} of step time.",
        evidence=(
            f"Rank {worst.rank.number} computes for {worst.idle[0]:.0%} of the time, and its peers for "
            f"{worst.idle[1]:.0%}.",
        ),
        path=(
            f"Is a rank lastingly later than its peers? Yes: {listed(ranks)}.",
            "Is it one of a few, well apart from the rest, or has it become slower than it was? No.",
        ),
        action="See whether they have more to do, or slower hardware, than the other ranks.",
    )
