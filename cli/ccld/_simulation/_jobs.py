"""A Megatron-like job for any number of ranks."""

import math

from ._layout import RANKS_PER_HOST, Layout
from ._scenario import Fault, Noise, Scenario

# A slowdown shows only over several steps, and should be named within 10 s.
_STEP_S = 0.5
_OPERATIONS_A_SECOND = 3000
# Each doubling of the ranks makes the wait for the slowest longer, by about this share of a step.
_WAITING = 0.009
_MICROBATCHES_A_STAGE = 4
# A spike holds up all of a step's tensor-parallel transfers, so a large job would have a long one in every step.
_SPIKING_RANKS = 2
# One rank is told from the others by a majority of its replicas, and one link by two that lead to other hosts.
LEAST_REPLICAS = LEAST_HOSTS = 3


def layout_for(ranks: int) -> Layout:
    """With no small factor, all ranks make up one tensor-parallel group."""
    widths = [width for width in (8, 4, 2, 7, 5, 3) if ranks % width == 0]
    tensor = next((width for width in widths if ranks // width >= LEAST_REPLICAS), widths[-1] if widths else ranks)
    for stages in (8, 4, 6, 5, 3, 2):
        data, left = divmod(ranks // tensor, stages)
        if not left and data >= LEAST_REPLICAS and data * tensor >= LEAST_HOSTS * RANKS_PER_HOST:
            return Layout(stages, data, tensor)
    return Layout(1, ranks // tensor, tensor)


def job_for(layout: Layout, seed: int, fault: Fault) -> Scenario:
    microbatches, piped = _MICROBATCHES_A_STAGE * layout.stages, layout.stages > 1
    transfers = 4 * microbatches * (layout.stages - 1) / layout.stages
    operations = _OPERATIONS_A_SECOND * _STEP_S * (1 + _WAITING * math.log2(layout.size))
    each_pass = round((operations - transfers) / 2 / microbatches)
    return Scenario(
        seed=seed,
        tensor=layout.tensor,
        data=layout.data,
        stages=layout.stages,
        step_s=_STEP_S,
        buckets=4 if piped else 1,  # either way they follow the last backward pass, so a rank does one thing at a time
        microbatches=microbatches,
        tensor_operations=2 * microbatches * each_pass,
        data_share=0.1,
        norm=True,
        flows=True,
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
