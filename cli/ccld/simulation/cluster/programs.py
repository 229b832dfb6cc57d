"""The communication kernels of one step, in the order in which each rank runs them. Each blocks the next.

A rank's "place" is how many of the step's kernels it has passed. Its "counters" count its collectives in each group
that is used, and then its sends and receives.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ccld_proto.codes import ALL_REDUCE, BROADCAST, DTYPE_NAMES, RECV, SEND
from ccld_proto.tables import OPERATION

from ..timing.scenario import Scenario
from ..timing.timeline import HOPS_SHARE, NETWORK_BYTES_PER_SECOND, Steps
from .groups import DATA, EMBEDDING, GRADIENTS, MODEL, PIPELINE, STAGE, TENSOR, USED, WORLD

INT32, FLOAT32, BFLOAT16 = map(DTYPE_NAMES.index, ("int32", "float32", "bfloat16"))

TO_NEXT, FROM_NEXT, TO_PREVIOUS, FROM_PREVIOUS = range(USED, USED + 4)
COUNTERS = USED + 4


class Call(NamedTuple):
    function: int
    bytes: int
    dtype: int = FLOAT32
    peer: int = -1

    @property
    def collective(self) -> bool:
        return self.function not in (SEND, RECV)


# A kernel is one collective, or a send and a receive that NCCL runs together. The keys are counters.
Kernel = dict[int, Call]

# The small collectives after the gradient norm. Each takes about one network latency.
TAIL = (
    (EMBEDDING, Call(ALL_REDUCE, 1 << 18, BFLOAT16)),
    (DATA, Call(ALL_REDUCE, 8)),  # the loss
    (STAGE, Call(ALL_REDUCE, 4096)),  # the scales of FP8
    (WORLD, Call(ALL_REDUCE, 12)),  # timers
    (WORLD, Call(BROADCAST, 4, INT32, peer=0)),  # whether to save or stop
)


class Programs:
    """Tables of a step's kernels for each role. A role is a pipeline stage, or a rank whose order a fault changed."""

    def __init__(self, kernels: Sequence[Sequence[Kernel]]) -> None:
        self.kernels = kernels
        self.lengths = np.array([len(program) for program in kernels])
        flat = [
            (role, place, counter, *call)
            for role, program in enumerate(kernels)
            for place, kernel in enumerate(program)
            for counter, call in kernel.items()
        ]
        roles, places, self.counters, *fields = np.array(flat).T
        made = np.zeros((len(kernels), self.lengths.max() + 1, COUNTERS), np.int64)
        made[roles, places + 1, self.counters] = 1
        # By role and place: the value of each counter, and the index in `operations` of the next operation.
        self.counts = made.cumsum(axis=1)
        self.each_step = self.counts[:, -1]
        self.firsts = self.counts.sum(axis=2) + np.searchsorted(roles, np.arange(len(kernels)))[:, None]
        self.operations = np.zeros(len(flat), OPERATION)
        for name, column in zip(Call._fields, fields, strict=True):
            self.operations[name] = column
        self.operations["communicator"] = np.where(self.counters < USED, self.counters, PIPELINE) + 1
        self.operations["sequence"] = self.counts[roles, places + 1, self.counters]
        self.places = places

    def place_of(self, role: int, counter: int, count: int) -> int:
        """Return the place at which a counter's operation number `count` (from 1) is the next to run."""
        return int(np.searchsorted(self.counts[role, :, counter], count)) - 1


def stage_programs(scenario: Scenario, steps: Steps) -> list[list[Kernel]]:
    """Return the kernels of each pipeline stage, with the operation sizes that `steps` was timed with."""
    sizes = {group: operations.sizes.tolist() for group, operations in steps.groups.items()}
    layer = {TENSOR: Call(ALL_REDUCE, sizes["tensor"][0], BFLOAT16)}
    one_pass = [layer] * (scenario.tensor_operations // scenario.microbatches // 2)
    buckets = [{GRADIENTS: Call(ALL_REDUCE, size)} for size in sizes.get("data", ())]
    norm = {MODEL: Call(ALL_REDUCE, sizes["model"][0])}
    programs = []
    for stage in range(scenario.stages):
        skipped = {EMBEDDING: scenario.stages == 1 or 0 < stage < scenario.stages - 1, DATA: scenario.data == 1}
        tail = [{group: call} for group, call in TAIL if not skipped.get(group)]
        programs.append([*filter(None, _passes(scenario, stage, one_pass)), *buckets, norm, *tail])
    return programs


def _passes(scenario: Scenario, stage: int, one_pass: list[Kernel]) -> Iterator[Kernel]:
    """Yield a stage's kernels in Megatron's 1F1B schedule. An exchange with a stage that does not exist is empty."""
    size = round(scenario.step_s * HOPS_SHARE / scenario.microbatches / 2 * NETWORK_BYTES_PER_SECOND)

    def exchange(*counters: int) -> Kernel:
        peers = {counter: stage + (1 if counter in (TO_NEXT, FROM_NEXT) else -1) for counter in counters}
        return {
            counter: Call(SEND if counter in (TO_NEXT, TO_PREVIOUS) else RECV, size, BFLOAT16, peer)
            for counter, peer in peers.items()
            if 0 <= peer < scenario.stages
        }

    warm_up = scenario.stages - 1 - stage
    for _ in range(warm_up):
        yield from (exchange(FROM_PREVIOUS), *one_pass, exchange(TO_NEXT))
    yield exchange(FROM_PREVIOUS)
    for left in reversed(range(scenario.microbatches - warm_up)):
        yield from (*one_pass, exchange(TO_NEXT, FROM_NEXT), *one_pass)
        yield exchange(TO_PREVIOUS, FROM_PREVIOUS) if left else exchange(TO_PREVIOUS)
    for _ in range(warm_up):
        yield from (exchange(FROM_NEXT), *one_pass, exchange(TO_PREVIOUS))
