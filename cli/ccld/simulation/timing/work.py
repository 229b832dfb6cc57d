"""Draws each rank's working time in each step, and its links' slowdown, before any waiting is added."""

from typing import NamedTuple

import numpy as np

from .layout import Array
from .scenario import Phase, Scenario

FORWARD_SHARE = 1 / 3
# Shares of a step. The lead is the time before its first operation: the previous optimizer step, and data loading.
_LEAD_SHARE, _COMPUTE_SHARE = 0.04, 0.9
_HICCUP_SHARE, _HICCUP_TAIL, _MAX_HICCUP_S = 0.05, 1.5, 3.0
_SMALL_COLLECTION_S = 0.002
_RUN_QUEUE_SHARE = 0.003
_CONTENTION_SIGMA = 0.3
_SLOWER_THROUGHOUT = ("straggler", "slow_host", "throttled", "mixed", "heavy_stage")


class Work(NamedTuple):
    """The seconds that each rank spends on its own work, indexed by step and rank."""

    lead: Array
    compute: Array
    collection: Array  # garbage collection, which is part of the lead
    run_queue: Array


class Workers:
    def __init__(self, scenario: Scenario, rng: np.random.Generator) -> None:
        self._scenario, self._rng, self._steps = scenario, rng, 0
        layout, spread = scenario.layout, scenario.noise.spread
        # Stages are never cut quite evenly.
        self._lasting = rng.lognormal(0, spread, layout) * rng.lognormal(0, spread, (layout.stages, 1, 1))
        self._turns = rng.permutation(layout.size).reshape(layout) * scenario.fault.turn_steps // layout.size
        bubble = (layout.stages - 1) / (scenario.microbatches + layout.stages - 1)
        # Transfers that computation does not hide take up part of the step.
        transfers = scenario.tensor_share if layout.tensor > 1 else 0.0
        transfers += scenario.data_share if layout.stages > 1 and layout.data > 1 else 0.0
        self._compute_s = scenario.step_s * (_COMPUTE_SHARE - transfers) * (1 - bubble)

    def work(self, phase: Phase, count: int) -> Work:
        scenario, rng, noise = self._scenario, self._rng, self._scenario.noise
        shape = count, *scenario.layout
        pace = self._lasting * phase.slowdown * phase.batch * rng.lognormal(0, noise.jitter, shape)
        pace *= 1 if phase.training else FORWARD_SHARE
        collection = (rng.random(shape) < noise.collections) * rng.exponential(_SMALL_COLLECTION_S, shape)
        compute = self._compute_s * pace
        work = Work(scenario.step_s * _LEAD_SHARE * pace, compute, collection, compute * _RUN_QUEUE_SHARE)
        if phase.faulty:
            self._apply_fault(work)
        work.lead[:] += collection + self._hiccups_s(shape)
        work.lead[0] += phase.stall_s
        self._steps += count
        return work

    def _hiccups_s(self, shape: tuple[int, ...]) -> Array:
        rng, scenario, hiccups_s = self._rng, self._scenario, np.zeros(shape)
        count = rng.poisson(scenario.noise.hiccups * shape[0])
        lengths_s = (1 + rng.pareto(_HICCUP_TAIL, count)) * _HICCUP_SHARE * scenario.step_s
        hiccups_s.flat[rng.integers(hiccups_s.size, size=count)] = np.minimum(lengths_s, _MAX_HICCUP_S)
        return hiccups_s

    def _apply_fault(self, work: Work) -> None:
        fault, layout, (lead, compute, collection, run_queue) = self._scenario.fault, self._scenario.layout, work
        factors, excess = layout.where(fault.ranks, fault.factor), fault.factor - 1
        if fault.kind in _SLOWER_THROUGHOUT:
            lead *= factors
            compute *= factors
        elif fault.kind == "loader":
            lead += (lead + compute) * (factors - 1)
        elif fault.kind == "cpu_contention":
            starved_s = compute * (factors - 1) * self._mean_one(_CONTENTION_SIGMA, compute.shape)
            compute += starved_s
            run_queue += starved_s
        elif fault.kind == "gc":
            steps = self._steps + np.arange(len(lead)).reshape(-1, 1, 1, 1)
            collection += (steps % fault.turn_steps == self._turns) * excess * self._scenario.step_s
        elif fault.kind == "uneven":
            compute *= self._mean_one(excess, (len(lead), 1, layout.data, 1))

    def _mean_one(self, sigma: float, shape: tuple[int, ...]) -> Array:
        return self._rng.lognormal(-(sigma**2) / 2, sigma, shape)


def link_factors(scenario: Scenario, phase: Phase, group: str) -> Array:
    """Return each rank's transfer slowdown in a group. A NIC fault spares tensor parallelism, which uses NVLink."""
    fault = scenario.fault
    slowed = phase.faulty and (group != "tensor" or fault.kind == "nvlink" or fault.tensor_too)
    return scenario.layout.where(fault.ranks if slowed else (), fault.link_factor)
