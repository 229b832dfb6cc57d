"""Which samples make up each step. The world's size and the cost model have no say in it."""

import numpy as np
from numpy.typing import NDArray


def draw_steps(tokens: NDArray[np.int64], tokens_per_step: int, seed: int, epoch: int = 0) -> list[NDArray[np.int64]]:
    """Shuffles the samples, and cuts them into steps of as many as fit. One that fits no step has a step to itself."""
    # A bit generator's stream is the same in every release of numpy, which `Generator.permutation` does not promise.
    order = np.argsort(np.random.PCG64([seed, epoch]).random_raw(len(tokens)), kind="stable")
    ends = np.cumsum(tokens[order])
    steps, first = [], 0
    while first < len(order):
        budget = tokens_per_step + (ends[first - 1] if first else 0)
        last = max(first + 1, int(np.searchsorted(ends, budget, side="right")))
        steps.append(order[first:last])
        first = last
    return steps
