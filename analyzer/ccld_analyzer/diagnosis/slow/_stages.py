"""Work that is uneven by design: a pipeline stage that is heavier in every replica, or ranks with more to do."""

from typing import NamedTuple

import numpy as np

from ...state._job import Rank
from .._finding import Finding, listed, numbers
from ._lateness import Lateness
from ._statistics import Shares, lower_median, onset
from ._turns import WINDOW_S, WINDOW_STRETCHES
from ._view import View, covering

KEY = "stage"
# Layers come whole, so stages always differ a little.
_HEAVIER = 1.15
_LEAST_COST = 0.05
_RANKS_CONSULTED = 3


class _Load(NamedTuple):
    ranks: list[Rank]
    share: float  # of time that even its least loaded rank computes for
    series: Shares
    seconds: Shares


def find_heavy_stage(view: View) -> Finding | None:
    staged = [stage for stage in view.stages if stage[0].number in view.pipeline_of] if view.pipeline_of else []
    loads = [load for stage in staged if (load := _load(view, stage))]
    if len(loads) < max(len(staged), 2):
        return None
    shares = np.array([load.share for load in loads])
    known = view.memory.get(KEY)
    ease, top, usual = 0.7 if known else 1.0, shares.max(), lower_median(shares)
    cost = float(top - shares.mean())
    if top - usual < (_HEAVIER - 1) * ease * usual or cost < _LEAST_COST * ease:
        return None
    heavy = [load for load in loads if load.share > (top + usual) / 2]
    heaviest, ordinary = loads[int(shares.argmax())], next(load for load in loads if load.share == usual)
    count = min(len(heaviest.series), len(ordinary.series))
    stretches = onset(heaviest.series[-count:] - ordinary.series[-count:], top - usual)
    suspects = [rank for load in heavy for rank in load.ranks]
    since, anchor = known or (view.now - float(heaviest.seconds[-stretches:].sum()), f"stage:{suspects[0].operations}")
    replicas = "" if len(heaviest.ranks) == 1 else " in every replica"
    return Finding(
        kind="computation_slow",
        cause="workload_imbalance",
        severity="info",
        remedy="fix_code",
        anchor=anchor,
        since=since,
        suspects=numbers(suspects),
        waiting=numbers({rank for load in loads for rank in load.ranks} - set(suspects)),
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


def _load(view: View, stage: list[Rank]) -> _Load | None:
    loads = []
    for rank in stage[:: max(len(stage) // _RANKS_CONSULTED, 1)]:
        timeline = view.timeline(rank)
        if timeline is None or len(timeline.idle) < WINDOW_STRETCHES or timeline.seconds.sum() < WINDOW_S:
            return None
        count = max(covering(timeline.seconds, WINDOW_S), WINDOW_STRETCHES)
        loads.append(_Load(stage, float(np.median(timeline.idle[-count:])), *timeline))
    return min(loads, key=lambda load: load.share)


def uneven_ranks(view: View, late: list[Lateness]) -> Finding | None:
    """For ranks that are lastingly late, and too many or too little apart from the rest for a fault to be likely."""
    worst = max(late, key=lambda one: one.cost, default=None)
    if worst is None or worst.cost < (_HEAVIER - 1) * worst.idle[1] * (0.7 if worst.key in view.memory else 1):
        return None
    ranks = [one.rank for one in late]
    return Finding(
        kind="computation_slow",
        cause="workload_imbalance",
        severity="info",
        remedy="investigate",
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
