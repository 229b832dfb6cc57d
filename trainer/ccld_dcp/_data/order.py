"""Chooses the samples of each step. The choice depends on neither the number of ranks nor the cost model."""

import numpy as np
from numpy.typing import NDArray


def draw_steps(tokens: NDArray[np.int64], tokens_per_step: int, seed: int, epoch: int = 0) -> list[NDArray[np.int64]]:
    """Shuffle the samples, and cut them into steps of up to `tokens_per_step`. A longer sample gets its own step."""
    # numpy keeps a bit generator's raw stream the same in every release, but not `Generator.permutation`.
    order = np.argsort(np.random.PCG64([seed, epoch]).random_raw(len(tokens)), kind="stable")
    ends = np.cumsum(tokens[order])
    steps, first = [], 0
    while first < len(order):
        budget = tokens_per_step + (ends[first - 1] if first else 0)
        last = max(first + 1, int(np.searchsorted(ends, budget, side="right")))
        steps.append(order[first:last])
        first = last
    return steps
