"""A simulated job that knows its right verdict."""

import math
from dataclasses import dataclass
from functools import cached_property

from ccld.simulation.timing import scenario

from .truth import Truth, truth_of


@dataclass(frozen=True)
class Noise(scenario.Noise):
    """Adds the occasional events of a healthy job, which `Phases` schedules."""

    warm_up: bool = False
    burst_every_s: float = math.inf  # one rank or host stalls or slows down for 1 to 3 s
    pause_every_s: float = math.inf  # all ranks pause together
    evaluate_every_s: float = math.inf
    checkpoint_every_s: float = math.inf  # on rank 0
    rebatch_every_s: float = math.inf


@dataclass(frozen=True)
class Fault(scenario.Fault):
    both_ways: bool = False  # the link into the faulty ranks is slow too


@dataclass(frozen=True)
class Scenario(scenario.Scenario):
    layers: int = 0  # FSDP's, in place of buckets; not for pipelines
    optimizer: bool = True
    gpu_clock: bool = True
    flows: bool = False  # whether agents report NCCL's network steps
    seen_inside_steps: bool = False  # whether agents also report once inside each long step
    noise: Noise = Noise()
    fault: Fault = Fault()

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
