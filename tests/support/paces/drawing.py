"""Scenarios by seed, each a job in which its fault can be told from the others."""

import math
import random
from dataclasses import replace

from ccld.simulation.timing.layout import RANKS_PER_HOST

from .scenario import Fault, Noise, Scenario
from .truth import FAULTS

_STEP_S, _ANY_STEP_S = (0.05, 10.0), (0.2, 180.0)
_SHORTEST_OPERATION_S = 0.001  # with the computation that goes with it
_LATE_ONSET_S, _LATE_ONSET_STEPS = (20.0, 40.0), (20, 40)
# Overlap or jitter can hide a fault, and one that costs nothing is no slowdown.
_LEAST_COST = 0.03
_TRIES = 2000
_FACTORS = {
    "straggler": (1.05, 5.0),
    "loader": (1.05, 5.0),
    "slow_host": (1.05, 3.0),
    "throttled": (1.1, 3.0),
    "mixed": (1.2, 2.0),
    "gc": (1.3, 3.0),
    "cpu_contention": (1.2, 3.0),
    "uneven": (1.12, 1.4),
    "heavy_stage": (1.15, 2.0),
}
# With no onset, a rank that is less slow than this only differs from its peers.
_LEAST_FROM_THE_START = 1.1
_LINK_FACTORS = 2.0, 20.0
_MOST_TURN_STEPS = 200
# Neither half of a mixed fault is so small that the other is the whole story.
_LEAST_PART = 0.35


def draw(seed: int, kind: str | None = None, most_ranks: int = 4096, least_ranks: int = 2) -> Scenario:
    """`kind` is "healthy" or one of FAULTS; by default, the faults take turns."""
    kind = kind or FAULTS[seed % len(FAULTS)]
    if kind not in ("healthy", *FAULTS):
        raise ValueError(f"{kind} is neither healthy nor one of {', '.join(FAULTS)}")
    rng = random.Random(f"{seed} {kind}")
    for _ in range(_TRIES):
        job = _job(rng, seed, least_ranks, most_ranks)
        if least_ranks <= job.ranks <= most_ranks and _suits(job, kind):
            scenario = job if kind == "healthy" else replace(job, fault=_fault(rng, job, kind))
            if kind == "healthy" or _is_felt(scenario):
                return scenario
    raise ValueError(f"no job of {least_ranks} to {most_ranks} ranks suits {kind}")


def draw_healthy(seed: int, spread: float, most_ranks: int) -> Scenario:
    """Return a healthy job with every occasional event, GPUs that differ by `spread`, and steps of up to minutes."""
    rng = random.Random(f"{seed} every event")
    while not 2 <= (job := _job(rng, seed, 2, most_ranks, _ANY_STEP_S)).ranks <= most_ranks:
        pass
    noise = replace(draw_noise(rng, job.ranks, job.step_s, chance=1), spread=spread)
    return replace(job, noise=noise, seen_inside_steps=True)


def draw_noise(rng: random.Random, ranks: int, step_s: float, chance: float = 0.5) -> Noise:
    """Each of the rarer events is part of the job with that chance."""

    def every_s(least_s, least_steps):
        return max(least_s, least_steps * step_s) * rng.uniform(1, 4) if rng.random() < chance else math.inf

    return Noise(
        spread=rng.uniform(0, 0.01),
        jitter=_between(rng, 0.01, 0.06),
        transfer_jitter=rng.uniform(0.02, 0.15),
        hiccups=rng.uniform(0.2, 1) * (0.05 + ranks / 2000),
        collections=rng.uniform(0, 0.05),
        warm_up=rng.random() < chance,
        burst_every_s=every_s(40, 30),
        pause_every_s=every_s(60, 50),
        evaluate_every_s=every_s(90, 150),
        checkpoint_every_s=every_s(120, 150),
        rebatch_every_s=every_s(90, 150),
    )


def _between(rng, least, most):
    return math.exp(rng.uniform(math.log(least), math.log(most)))


def _job(rng, seed, least_ranks, most_ranks, step_range_s=_STEP_S):
    style = rng.choice(["ddp", "ddp", "fsdp", "fsdp", "pipeline", "pipeline", "pipeline"])
    tensor, stages = rng.choice([1, 1, 1, 2, 4, 8]), rng.choice([2, 3, 4, 8, 16]) if style == "pipeline" else 1
    data = max(round(_between(rng, least_ranks, most_ranks * 1.2) / tensor / stages), 1)
    if data * tensor > RANKS_PER_HOST:  # whole hosts
        data = min(data, most_ranks // (tensor * stages)) * tensor // RANKS_PER_HOST * RANKS_PER_HOST // tensor
    data, step_s, gpu_clock = max(data, 1), _between(rng, *step_range_s), rng.random() < 0.8
    most_operations = int(step_s / _SHORTEST_OPERATION_S)
    return Scenario(
        seed=seed,
        tensor=tensor,
        data=data,
        stages=stages,
        step_s=step_s,
        buckets=round(_between(rng, 1, 30 if stages == 1 else 4)),
        layers=min(rng.randint(4, 60), most_operations // 3) * (style == "fsdp" and data > 1),
        microbatches=stages * rng.choice([1, 2, 4, 8]),
        tensor_operations=min(4 * rng.randint(4, 200), most_operations),
        data_share=rng.uniform(0.03, 0.4 if stages == 1 else 0.15),
        tensor_share=rng.uniform(0.05, 0.2),
        norm=stages * tensor > 1 and rng.random() < 0.5,
        optimizer=rng.random() < 0.9 or stages == data * tensor * stages,  # or no timing would travel at all
        gpu_clock=gpu_clock,
        flows=gpu_clock and data * tensor > RANKS_PER_HOST and rng.random() < 0.7,
        noise=draw_noise(rng, tensor * data * stages, step_s),
    )


def _suits(job, kind):
    # The slow must be a minority of those that do the same work.
    hosts_a_stage = job.data * job.tensor // RANKS_PER_HOST
    return {
        "slow_host": hosts_a_stage >= 3,
        "cpu_contention": hosts_a_stage >= 2,
        "throttled": job.gpu_clock,
        "link": job.flows,
        "mixed": job.flows,
        "nvlink": job.gpu_clock and not job.flows and job.data > 1 and (job.tensor > 1 or job.data <= RANKS_PER_HOST),
        "uneven": job.data > 1,
        "heavy_stage": job.data > 1 < job.stages,
    }.get(kind, True)


def _fault(rng, job, kind):
    rank = rng.choice([0, *(rng.randrange(job.ranks) for _ in range(5))])
    ranks = {
        "slow_host": job.layout.host_of(rank),
        "cpu_contention": job.layout.host_of(rank),
        "heavy_stage": job.layout.numbers[rng.choice([-1, -1, 0, rng.randrange(job.stages)])].ravel().tolist(),
        "gc": (),
        "uneven": (),
    }.get(kind, [rank])
    # With no peer to be compared with, only a change can show a fault.
    alone = job.data * job.tensor == 1 or (kind == "nvlink" and job.tensor == 1)
    late = kind != "heavy_stage" and (alone or rng.random() < 0.6)
    onset_s = max(rng.uniform(*_LATE_ONSET_S), job.step_s * rng.uniform(*_LATE_ONSET_STEPS))
    least, most = _FACTORS.get(kind, (None, None))
    if not late and kind in ("straggler", "loader", "slow_host"):
        least = _LEAST_FROM_THE_START
    return Fault(
        kind,
        tuple(ranks),
        onset_s=onset_s * late,
        factor=1 + _between(rng, least - 1, most - 1) if least else 1.0,
        link_factor=_between(rng, *_LINK_FACTORS) if kind in ("link", "nvlink", "mixed") else 1.0,
        # Between two hosts, both ends of such a link would look alike.
        both_ways=job.data * job.tensor >= 3 * RANKS_PER_HOST and rng.random() < 0.5,
        turn_steps=min(round(job.ranks * rng.uniform(1, 3)), _MOST_TURN_STEPS),
    )


def _is_felt(scenario):
    cost, fault = scenario.truth.slowdown, scenario.fault
    if fault.kind != "mixed":
        return cost >= _LEAST_COST
    halves = replace(fault, factor=1.0), replace(fault, link_factor=1.0)
    return all(replace(scenario, fault=half).truth.slowdown >= max(_LEAST_PART * cost, _LEAST_COST) for half in halves)
