"""Where ranks sit. Arrays over ranks have a layout's shape, and flatten into the order of their numbers."""

from typing import NamedTuple

import numpy as np

RANKS_PER_HOST = 8
STAGES, REPLICAS, SHARDS = -3, -2, -1
# The axes along which each group's communicators run.
_AXES = {"tensor": (SHARDS,), "data": (REPLICAS,), "pipeline": (STAGES,), "model": (STAGES, SHARDS)}


class Layout(NamedTuple):
    stages: int
    data: int
    tensor: int

    @property
    def size(self) -> int:
        return self.stages * self.data * self.tensor

    @property
    def numbers(self) -> np.ndarray:
        return np.arange(self.size).reshape(self)

    def members(self, group: str) -> np.ndarray:
        """Ranks, by communicator and local rank."""
        axes = _AXES[group]
        moved = np.moveaxis(self.numbers, axes, range(-len(axes), 0))
        return moved.reshape(-1, np.prod([self[axis] for axis in axes]))

    def successors(self) -> np.ndarray:
        """By rank, the next in its data-parallel ring between hosts. NCCL gives each GPU's NIC a ring of its own."""
        return np.roll(self.numbers, -max(RANKS_PER_HOST // self.tensor, 1), REPLICAS).ravel()

    def host_of(self, rank: int) -> range:
        first = rank - rank % RANKS_PER_HOST
        return range(first, min(first + RANKS_PER_HOST, self.size))

    def where(self, ranks, value: float, otherwise: float = 1.0) -> np.ndarray:
        values = np.full(self.size, otherwise)
        values[list(ranks)] = value
        return values.reshape(self)
