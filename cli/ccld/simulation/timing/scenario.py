"""The parameters of a simulated job, its noise and its fault. Times are seconds since the job started."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from .layout import Array, Layout


@dataclass(frozen=True)
class Noise:
    """Random variation that healthy jobs have too. The default is none."""

    spread: float = 0.0  # the sigma of permanent differences between GPUs, as a share of their work
    jitter: float = 0.0  # the sigma of differences from step to step
    transfer_jitter: float = 0.0
    spikes: float = 0.01  # the chance that a transfer takes several times as long, if there is jitter
    hiccups: float = 0.0  # how many ranks pause briefly in a step; the lengths are Pareto-distributed
    collections: float = 0.0  # a rank's chance of a small garbage collection in a step


@dataclass(frozen=True)
class Fault:
    kind: str = "healthy"  # or "link", "nvlink", or a kind that `Workers` applies
    ranks: tuple[int, ...] = ()
    onset_s: float = 0.0  # the fault affects the steps that begin after this
    # The ranks' slowdown factor. For gc, factor - 1 is a collection's length in steps. For uneven, it is the sigma.
    factor: float = 1.0
    link_factor: float = 1.0  # how many times longer their transfers take
    tensor_too: bool = False  # their tensor-parallel transfers are slow too
    turn_steps: int = 1  # for gc: each rank collects once in this many steps


class Phase(NamedTuple):
    """A stretch of time in which a job behaves in one way. The default is normal training that never ends."""

    until_s: float = math.inf
    faulty: bool = False
    training: bool = True
    batch: float = 1.0  # the batch size, relative to the first
    slowdown: Array | float = 1.0  # how many times longer each rank works
    stall_s: Array | float = 0.0  # a pause before the phase's first step


@dataclass(frozen=True)
class Scenario:
    seed: int = 0
    tensor: int = 1
    data: int = 8
    stages: int = 1
    step_s: float = 0.1  # roughly, when healthy
    buckets: int = 4  # DDP's gradient buckets; in a pipeline they follow the last backward pass
    microbatches: int = 8
    tensor_operations: int = 64  # in a step
    data_share: float = 0.15  # the time of a step's transfers, hidden or not, as a share of `step_s`
    tensor_share: float = 0.1
    norm: bool = False  # a replica's ranks end each step with an all-reduce of the gradient's norm
    noise: Noise = Noise()
    fault: Fault = Fault()

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.stages, self.data, self.tensor)

    @property
    def ranks(self) -> int:
        return self.layout.size
