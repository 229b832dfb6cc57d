"""A simulated job that knows its right verdict."""

from dataclasses import dataclass
from functools import cached_property

from ccld.simulation.timing import scenario
from ccld.simulation.timing.scenario import Fault, Noise

from .truth import Truth, truth_of

__all__ = ["Fault", "Noise", "Scenario"]


@dataclass(frozen=True)
class Scenario(scenario.Scenario):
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
