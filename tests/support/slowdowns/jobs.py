"""The shapes of job. A healthy step takes about STEP_S in each."""

from dataclasses import dataclass

from support.faults import layouts
from support.faults.layouts import Layout

STEP_S = 0.1
SMALL_MB = 0.02


@dataclass(frozen=True)
class Job:
    layout: Layout
    parts: int = 1  # DDP's buckets, FSDP's layers, or a grid's microbatches
    megabytes: float = SMALL_MB  # of gradients, in each step

    def __str__(self):
        return f"{self.layout}" + f"in{self.parts}" * (self.parts > 1) + f"-{self.megabytes}MB" * (self.megabytes >= 1)

    @property
    def busy_share(self):
        """Of a healthy step, for each rank. The rest is the pipeline's bubble."""
        return self.parts / (self.parts + self.layout.pipeline - 1)


def flat(size, megabytes=SMALL_MB):
    return Job(layouts.flat(size), 1, megabytes)


def ddp(size, megabytes=SMALL_MB, *, buckets=1):
    return Job(layouts.ddp(size), buckets, megabytes)


def fsdp(size, megabytes=SMALL_MB, *, layers=2):
    return Job(Layout("fsdp", 1, size, 1), layers, megabytes)


def grid(tensor, data, pipeline=1, megabytes=SMALL_MB, *, microbatches=1):
    return Job(layouts.grid(tensor, data, pipeline), microbatches, megabytes)
