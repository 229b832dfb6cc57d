"""A job, its noise and its fault. Times are seconds from the job's start."""

import math
from dataclasses import dataclass
from functools import cached_property

from .layout import Layout
from .truth import Truth, truth_of


@dataclass(frozen=True)
class Noise:
    """What a healthy job has too. By default, nothing."""

    spread: float = 0.0  # the sigma of lasting differences between GPUs, as a share of their work
    jitter: float = 0.0  # the same from step to step
    transfer_jitter: float = 0.0
    hiccups: float = 0.0  # how many ranks have one in a step; their lengths are Pareto's
    collections: float = 0.0  # a rank's chance of a small one in a step
    warm_up: bool = False
    burst_every_s: float = math.inf  # one rank or host stalls or crawls for 1 to 3 s
    pause_every_s: float = math.inf  # all ranks do
    evaluate_every_s: float = math.inf
    checkpoint_every_s: float = math.inf  # on rank 0
    rebatch_every_s: float = math.inf


@dataclass(frozen=True)
class Fault:
    kind: str = "healthy"  # or one of FAULTS
    ranks: tuple[int, ...] = ()
    onset_s: float = 0.0  # it holds for the steps that begin from then on
    # How many times longer they work. For gc, a collection takes factor - 1 steps; for uneven, that is the sigma.
    factor: float = 1.0
    link_factor: float = 1.0  # how many times longer their transfers take
    both_ways: bool = False  # the link into them is slow too
    turn_steps: int = 1  # for gc: each rank collects once in so many


@dataclass(frozen=True)
class Scenario:
    seed: int = 0
    tensor: int = 1
    data: int = 8
    stages: int = 1
    step_s: float = 0.1  # roughly, when healthy
    buckets: int = 4  # DDP's; in a pipeline they follow the last backward pass
    layers: int = 0  # FSDP's, in place of buckets; not for pipelines
    microbatches: int = 8
    tensor_operations: int = 64  # in a step
    data_share: float = 0.15  # the time of a step's transfers, hidden or not, as a share of `step_s`
    tensor_share: float = 0.1
    norm: bool = False  # a replica's ranks end each step with an all-reduce of the gradient's norm
    optimizer: bool = True
    gpu_clock: bool = True
    flows: bool = False  # NCCL's network steps are seen
    noise: Noise = Noise()
    fault: Fault = Fault()

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.stages, self.data, self.tensor)

    @property
    def ranks(self) -> int:
        return self.layout.size

    @cached_property
    def truth(self) -> Truth:
        return truth_of(self)

    @property
    def label(self) -> str:
        style = f"FSDP {self.layers}" if self.layers else f"DDP {self.buckets}" if self.data > 1 else "one replica"
        traits = {"host clock": not self.gpu_clock, "no optimizer": not self.optimizer, "norm": self.norm}
        fault, job = self.fault, f"{self.tensor}x{self.data}x{self.stages} {style}"
        what = f"{fault.kind} x{fault.factor:.2f} link x{fault.link_factor:.1f} from {fault.onset_s:.0f} s"
        steps = f"{self.step_s:.2f} s a step, jitter {self.noise.jitter:.1%}"
        return ", ".join([job, steps, *filter(traits.get, traits), "healthy" if fault.kind == "healthy" else what])
