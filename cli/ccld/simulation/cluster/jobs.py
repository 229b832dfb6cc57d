"""Chooses the parallel layout and timing of a Megatron-style job for any number of ranks."""

import math

from ..timing.layout import RANKS_PER_HOST, Layout
from ..timing.scenario import Fault, Noise, Scenario

# A slowdown shows only over several steps, and should be named within 10 s.
_STEP_S = 0.5
_OPERATIONS_PER_SECOND = 3000
# Each doubling of the ranks lengthens the wait for the slowest one by about this share of a step.
_WAITING = 0.009
_MICROBATCHES_PER_STAGE = 4
# A spike delays all of a step's tensor-parallel transfers. Without this cap, large jobs would spike in every step.
_SPIKING_RANKS = 2
# Blaming a rank needs a majority of its replicas, and blaming a link needs two others that go to other hosts.
MIN_REPLICAS = MIN_HOSTS = 3


def layout_for(ranks: int) -> Layout:
    """Split ranks into pipeline, data and tensor parallelism. With no small factor, all form one tensor group."""
    widths = [width for width in (8, 4, 2, 7, 5, 3) if ranks % width == 0]
    tensor = next((width for width in widths if ranks // width >= MIN_REPLICAS), widths[-1] if widths else ranks)
    for stages in (8, 4, 6, 5, 3, 2):
        data, left = divmod(ranks // tensor, stages)
        if not left and data >= MIN_REPLICAS and data * tensor >= MIN_HOSTS * RANKS_PER_HOST:
            return Layout(stages, data, tensor)
    return Layout(1, ranks // tensor, tensor)


def job_for(layout: Layout, seed: int, fault: Fault) -> Scenario:
    microbatches, piped = _MICROBATCHES_PER_STAGE * layout.stages, layout.stages > 1
    transfers = 4 * microbatches * (layout.stages - 1) / layout.stages
    operations = _OPERATIONS_PER_SECOND * _STEP_S * (1 + _WAITING * math.log2(layout.size))
    each_pass = round((operations - transfers) / 2 / microbatches)
    return Scenario(
        seed=seed,
        tensor=layout.tensor,
        data=layout.data,
        stages=layout.stages,
        step_s=_STEP_S,
        buckets=4 if piped else 1,  # they follow the last backward pass, so nothing overlaps
        microbatches=microbatches,
        tensor_operations=2 * microbatches * each_pass,
        data_share=0.1,
        norm=True,
        noise=Noise(
            spread=0.004,
            jitter=0.015,
            transfer_jitter=0.05,
            spikes=min(Noise.spikes, _SPIKING_RANKS / layout.size),
            hiccups=0.05 + layout.size / 20_000,
            collections=0.01,
        ),
        fault=fault,
    )
