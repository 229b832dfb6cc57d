"""Computes the times that the probe would measure, for many similar steps at once.

Each step starts when the last rank has finished the one before. A rank that finished earlier spends the difference
waiting in its next operation. A step's many tensor-parallel collectives are spread evenly over its computation.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from . import schedules
from .layout import REPLICAS, SHARDS, STAGES, Array
from .scenario import Phase, Scenario
from .schedules import Collectives, Passes
from .work import FORWARD_SHARE, Work, Workers, link_factors

NETWORK_BYTES_PER_SECOND, _NVLINK_BYTES_PER_SECOND = 25e9, 200e9
LATENCY_S, _SCALAR_BYTES = 30e-6, 4
HOPS_SHARE = 0.01  # the share of a step that a pipeline stage spends sending
_SPIKE_TAIL = 2.0
_FIRST_BUCKET = 0.1  # DDP keeps it small
# The limit on steps x operations x ranks that are computed together, so that they fit in the CPU's cache.
_MAX_VALUES, _MAX_STEPS = 200_000, 256


class Operations(NamedTuple):
    """One group's collectives in each step."""

    functions: list[str]
    sizes: Array
    busy: Array  # by step and rank
    # Maps steps and places to each rank's clock, busy and idle time within the step, and the operation's duration.
    at: Callable[[Array, Array], tuple[Array, ...]]


class Steps(NamedTuple):
    phase: Phase
    seconds: Array
    work: Work
    idle: Array
    longest_operation: Array
    longest_gap: Array
    groups: dict[str, Operations]
    exchanges: int  # a stage's sends to each neighbour in a step
    began: Array  # when a rank's passes began, with those of its tensor-parallel partners
    done: Array  # and when they ended


class _Shards(NamedTuple):
    """The times of a tensor-parallel group, whose ranks run in lockstep at the pace of the slowest."""

    lead: Array
    compute: Array


class Timeline:
    def __init__(self, scenario: Scenario) -> None:
        self._scenario, self._rng = scenario, np.random.default_rng([scenario.seed, 2])
        self._workers = Workers(scenario, np.random.default_rng([scenario.seed, 3]))

    def runs(self, phase_at: Callable[[float], Phase] = lambda now: Phase()) -> Iterator[tuple[Steps, int]]:
        """Yield blocks of steps forever, each with the number of its steps that happen before its phase ends."""
        now, onset_s = 0.0, self._scenario.fault.onset_s
        while True:
            phase = phase_at(now)._replace(faulty=now >= onset_s)
            if not phase.faulty:
                phase = phase._replace(until_s=min(phase.until_s, onset_s))
            steps = self.steps(phase, math.ceil(min((phase.until_s - now) / self._scenario.step_s, _MAX_STEPS)))
            ends = now + steps.seconds.cumsum()
            count = min(int(np.searchsorted(ends, phase.until_s)) + 1, len(ends))
            yield steps, count
            now = float(ends[count - 1])

    def steps(self, phase: Phase, wanted: int) -> Steps:
        """Compute up to `wanted` steps of a phase. A large job gets fewer, but always at least one."""
        scenario = self._scenario
        functions, sizes = self._data_operations(phase)
        count = max(min(wanted, _MAX_VALUES // (scenario.ranks * (len(sizes) + 4))), 1)
        work = self._workers.work(phase, count)
        shards = self._shards(phase, work)
        passes = self._passes(phase, shards)
        idle, finished, longest = work.lead + work.compute, passes.done, passes.longest_wait
        longest_gap = work.lead + work.compute * (1 - FORWARD_SHARE) / scenario.microbatches
        groups, done = {}, passes.done
        if scenario.data > 1:
            collectives = self._collectives(phase, shards, passes, self._data_transfers(phase, count, sizes))
            gaps, durations = _gaps_and_durations(collectives)
            longest_gap = longest_gap if scenario.stages > 1 else gaps.max(axis=1)
            groups["data"], idle = _data(functions, sizes, collectives, gaps, durations, work, shards, passes)
            done, finished, longest = collectives.done, collectives.end[:, -1], np.maximum(longest, durations.max(1))
        norm = scenario.norm and phase.training
        seconds = finished.max((STAGES, REPLICAS, SHARDS), keepdims=True) + LATENCY_S * norm
        early = np.broadcast_to(seconds - finished, idle.shape)
        if norm:
            groups["model"] = _norm(seconds, early, idle)
        if scenario.tensor > 1:
            carried = early * (not norm and scenario.stages == 1)
            groups["tensor"] = self._tensor(phase, work, shards, done, idle, carried)
            longest = np.maximum(
                longest, shards.lead - work.lead + (shards.compute - work.compute) / self._tensor_count(phase)
            )
            longest_gap = work.lead + work.compute / self._tensor_count(phase)
        exchanges = scenario.microbatches * (scenario.stages > 1)
        longest = np.maximum(longest, early)
        return Steps(phase, seconds.ravel(), work, idle, longest, longest_gap, groups, exchanges, shards.lead, done)

    def _noisy(self, seconds: Array, shape: tuple[int, ...]) -> Array:
        sigma, rng = self._scenario.noise.transfer_jitter, self._rng
        spikes = (rng.random(shape) < self._scenario.noise.spikes * bool(sigma)) * rng.pareto(_SPIKE_TAIL, shape)
        return seconds * (rng.lognormal(0, sigma, shape) + spikes)

    def _tensor_count(self, phase: Phase) -> int:
        return max(self._scenario.tensor_operations // (1 if phase.training else 2), 1)

    def _tensor_size(self, phase: Phase) -> int:
        scenario = self._scenario
        seconds = scenario.step_s * scenario.tensor_share * phase.batch / scenario.tensor_operations
        return round(seconds * _NVLINK_BYTES_PER_SECOND)

    def _shards(self, phase: Phase, work: Work) -> _Shards:
        if self._scenario.tensor == 1:
            return _Shards(work.lead, work.compute)
        lead, compute = work.lead.max(SHARDS, keepdims=True), work.compute.max(SHARDS, keepdims=True)
        slowness = link_factors(self._scenario, phase, "tensor").max(SHARDS, keepdims=True)
        transfers_s = self._tensor_count(phase) * self._tensor_size(phase) / _NVLINK_BYTES_PER_SECOND * slowness
        return _Shards(lead, compute + self._noisy(transfers_s, compute.shape))

    def _passes(self, phase: Phase, shards: _Shards) -> Passes:
        scenario = self._scenario
        if scenario.stages == 1:
            return Passes(shards.lead + shards.compute, *np.zeros((2, *shards.lead.shape)))
        slowness = link_factors(scenario, phase, "pipeline").max(SHARDS, keepdims=True)
        hop_s = scenario.step_s * HOPS_SHARE * phase.batch / scenario.microbatches / 2 * slowness
        return schedules.pipeline(*shards, self._noisy(hop_s, shards.lead.shape), scenario.microbatches)

    def _data_operations(self, phase: Phase) -> tuple[list[str], Array]:
        scenario = self._scenario
        if not phase.training:
            return ["all_reduce"], np.array([_SCALAR_BYTES])  # of a metric
        step_bytes = scenario.step_s * scenario.data_share * NETWORK_BYTES_PER_SECOND
        shares = np.array([_FIRST_BUCKET, *[1.0] * (scenario.buckets - 1)])
        return ["all_reduce"] * scenario.buckets, (step_bytes * shares / shares.sum()).astype(np.int64)

    def _data_transfers(self, phase: Phase, count: int, sizes: Array) -> Array:
        slowness = link_factors(self._scenario, phase, "data").max(REPLICAS, keepdims=True)
        usual_s = LATENCY_S + sizes.reshape(-1, 1, 1, 1) / NETWORK_BYTES_PER_SECOND * slowness
        return self._noisy(usual_s, (count, *usual_s.shape))

    def _collectives(self, phase: Phase, shards: _Shards, passes: Passes, transfers: Array) -> Collectives:
        if self._scenario.stages > 1:
            return schedules.in_turn(passes.done[:, None], transfers, passes.done)
        return schedules.buckets(*shards, transfers)

    def _tensor(
        self, phase: Phase, work: Work, shards: _Shards, done: Array, idle: Array, carried: Array
    ) -> Operations:
        count, first_wait, waits = self._tensor_count(phase), shards.lead - work.lead, shards.compute - work.compute

        def at(steps: Array, places: Array) -> tuple[Array, ...]:
            shares = ((places + 1) / count).reshape(-1, 1, 1, 1)
            own_lead, lead = work.lead[steps], shards.lead[steps]
            each = self._noisy(waits[steps] / count, lead.shape)
            duration = each + first_wait[steps] * (places == 0).reshape(shares.shape)
            clock, busy = lead + shares * (done[steps] - lead), first_wait[steps] + shares * waits[steps]
            return clock, busy, own_lead + shares * (idle[steps] - own_lead), duration

        sizes = np.full(count, self._tensor_size(phase))
        return Operations(["all_reduce"] * count, sizes, first_wait + waits + carried, at)


def _gaps_and_durations(collectives: Collectives) -> tuple[Array, Array]:
    freed = np.concatenate([np.zeros_like(collectives.end[:, :1]), collectives.end[:, :-1]], axis=1)
    gaps = np.maximum(collectives.ready - freed, 0)
    return gaps, collectives.end - freed - gaps


def _data(
    functions: list[str],
    sizes: Array,
    collectives: Collectives,
    gaps: Array,
    durations: Array,
    work: Work,
    shards: _Shards,
    passes: Passes,
) -> tuple[Operations, Array]:
    """Return the data-parallel operations, and the time in each step that a rank spends outside any operation."""
    outside, working = gaps.cumsum(axis=1), work.compute / shards.compute

    def idle(steps: Array, outside: Array) -> Array:
        return work.lead[steps] + (outside - shards.lead[steps] - passes.waited[steps]) * working[steps]

    def at(steps: Array, places: Array) -> tuple[Array, ...]:
        end, so_far = collectives.end[steps, places], outside[steps, places]
        return end, end - so_far, idle(steps, so_far), durations[steps, places]

    return Operations(functions, sizes, collectives.end[:, -1] - outside[:, -1], at), idle(slice(None), outside[:, -1])


def _norm(seconds: Array, early: Array, idle: Array) -> Operations:
    def at(steps: Array, _: Array) -> tuple[Array, ...]:
        return seconds[steps], early[steps], idle[steps], early[steps]

    return Operations(["all_reduce"], np.array([_SCALAR_BYTES]), early, at)
