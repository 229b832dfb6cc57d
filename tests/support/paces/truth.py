"""The right verdict on a scenario."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ccld.simulation.timing.layout import RANKS_PER_HOST, REPLICAS
from ccld.simulation.timing.scenario import Phase

from .timeline import Timeline

# The cost is a mean over this many steps, or over fewer of a large job, whose slowest rank varies less.
_COST_STEPS, _LEAST_COST_STEPS, _COST_RANK_STEPS = 400, 16, 32_768
_VERDICTS = {
    "straggler": ("computation_slow", "straggler", "culprits"),
    "loader": ("computation_slow", "straggler", "culprits"),
    "slow_host": ("computation_slow", "straggler", "culprits"),
    "throttled": ("computation_slow", "throttled", "culprits"),
    "link": ("communication_slow", "link", "culprits"),
    "nvlink": ("communication_slow", "link", "culprits"),
    "mixed": ("mixed_slow", "straggler", "culprits"),
    "gc": ("computation_slow", "gc", "suspects"),
    "cpu_contention": ("computation_slow", "cpu_contention", "suspects"),
    "uneven": ("computation_slow", "workload_imbalance", "suspects"),
    "heavy_stage": ("computation_slow", "workload_imbalance", "suspects"),
}
FAULTS = tuple(_VERDICTS)


def successors_of(layout):
    """Return each rank's next rank in its data-parallel ring between hosts. NCCL gives each NIC its own ring."""
    return np.roll(layout.numbers, -max(RANKS_PER_HOST // layout.tensor, 1), REPLICAS).ravel()


class Truth(NamedTuple):
    kind: str | None = None  # the class; None for a healthy job
    cause: str | None = None
    culprits: tuple[int, ...] = ()
    suspects: tuple[int, ...] | None = ()  # None where nothing tells the ranks apart, so that any will do
    onset_s: float = 0.0
    slowdown: float = 0.0  # the share of step time lost

    def matches(self, diagnosis) -> bool:
        """In class and ranks."""
        culprits, suspects = (
            tuple(sorted(one.rank for one in side)) for side in (diagnosis.culprits, diagnosis.suspects)
        )
        return (diagnosis.kind, culprits) == (self.kind, self.culprits) and self.suspects in (None, suspects)

    def wronged(self, diagnosis, now: float) -> set[int]:
        """The innocent among its culprits."""
        guilty = self.culprits if now >= self.onset_s else ()
        return {named.rank for named in diagnosis.culprits}.difference(guilty)


def truth_of(scenario) -> Truth:
    fault = scenario.fault
    if fault.kind == "healthy":
        return Truth()
    kind, cause, side = _VERDICTS[fault.kind]
    cost = 1 - _mean_step_s(scenario, faulty=False) / _mean_step_s(scenario, faulty=True)
    truth = Truth(kind, cause, onset_s=fault.onset_s, slowdown=cost)
    if fault.kind == "nvlink" and 1 in (scenario.tensor, scenario.data):
        return truth._replace(cause="unknown", suspects=None)  # no two slow communicators cross at the rank
    if fault.kind == "link" and not fault.both_ways:  # one slow link names both of its ends
        ends = (*fault.ranks, *(int(successors_of(scenario.layout)[rank]) for rank in fault.ranks))
        return truth._replace(suspects=tuple(sorted(ends)))
    return truth._replace(**{side: tuple(sorted(fault.ranks))})


def _mean_step_s(scenario, faulty):
    """With the jitter that hides some of a fault's cost, and without rare events."""
    timeline, seconds = Timeline(replace(scenario, noise=replace(scenario.noise, hiccups=0.0))), []
    wanted = max(min(_COST_STEPS, _COST_RANK_STEPS // scenario.ranks), _LEAST_COST_STEPS)
    while len(seconds) < wanted:
        seconds += timeline.steps(Phase(faulty=faulty), wanted - len(seconds)).seconds.tolist()
    return sum(seconds) / len(seconds)
