"""The parameters of a simulated job, its noise and its fault. Times are seconds since the job started."""

import math
from dataclasses import dataclass
from functools import cached_property

from .layout import Layout


@dataclass(frozen=True)
class Noise:
    """Random variation that healthy jobs have too. The default is none."""

    spread: float = 0.0  # the sigma of permanent differences between GPUs, as a share of their work
    jitter: float = 0.0  # the sigma of differences from step to step
    transfer_jitter: float = 0.0
    spikes: float = 0.01  # the chance that a transfer takes several times as long, if there is jitter
    hiccups: float = 0.0  # how many ranks pause briefly in a step; the lengths are Pareto-distributed
    collections: float = 0.0  # a rank's chance of a small garbage collection in a step
    warm_up: bool = False
    burst_every_s: float = math.inf  # one rank or host stalls or slows down for 1 to 3 s
    pause_every_s: float = math.inf  # all ranks pause together
    evaluate_every_s: float = math.inf
    checkpoint_every_s: float = math.inf  # on rank 0
    rebatch_every_s: float = math.inf


@dataclass(frozen=True)
class Fault:
    kind: str = "healthy"  # or a kind that `work` handles
    ranks: tuple[int, ...] = ()
    onset_s: float = 0.0  # the fault affects the steps that begin after this
    # The ranks' slowdown factor. For gc, factor - 1 is a collection's length in steps. For uneven, it is the sigma.
    factor: float = 1.0
    link_factor: float = 1.0  # how many times longer their transfers take
    both_ways: bool = False  # the link into them is slow too
    tensor_too: bool = False  # and so are their tensor-parallel transfers
    turn_steps: int = 1  # for gc: each rank collects once in this many steps


@dataclass(frozen=True)
class Scenario:
    seed: int = 0
    tensor: int = 1
    data: int = 8
    stages: int = 1
    step_s: float = 0.1  # roughly, when healthy
    buckets: int = 4  # DDP's gradient buckets; in a pipeline they follow the last backward pass
    layers: int = 0  # FSDP's, in place of buckets; not for pipelines
    microbatches: int = 8
    tensor_operations: int = 64  # in a step
    data_share: float = 0.15  # the time of a step's transfers, hidden or not, as a share of `step_s`
    tensor_share: float = 0.1
    norm: bool = False  # a replica's ranks end each step with an all-reduce of the gradient's norm
    optimizer: bool = True
    gpu_clock: bool = True
    flows: bool = False  # whether agents report NCCL's network steps
    noise: Noise = Noise()
    fault: Fault = Fault()

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.stages, self.data, self.tensor)

    @property
    def ranks(self) -> int:
        return self.layout.size
