"""A job's parallel layout. Arrays over ranks have the shape (stages, data, tensor), and flatten into rank order."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

# numpy's stubs lose the type in most arithmetic, so this alias is only documentation.
Array = Any

RANKS_PER_HOST = 8
STAGES, REPLICAS, SHARDS = -3, -2, -1
# The axes along which each group's communicators run.
_AXES = {
    "tensor": (SHARDS,),
    "data": (REPLICAS,),
    "pipeline": (STAGES,),
    "model": (STAGES, SHARDS),
    "stage": (REPLICAS, SHARDS),
    "world": (STAGES, REPLICAS, SHARDS),
}


class Layout(NamedTuple):
    stages: int
    data: int
    tensor: int

    @property
    def size(self) -> int:
        return self.stages * self.data * self.tensor

    @property
    def numbers(self) -> Array:
        return np.arange(self.size).reshape(self)

    def members(self, group: str) -> Array:
        """Return a group's global ranks, indexed by communicator and local rank."""
        axes = _AXES[group]
        moved = np.moveaxis(self.numbers, axes, range(-len(axes), 0))
        return moved.reshape(-1, math.prod(self[axis] for axis in axes))

    def host_of(self, rank: int) -> range:
        first = rank - rank % RANKS_PER_HOST
        return range(first, min(first + RANKS_PER_HOST, self.size))

    def where(self, ranks: Iterable[int], value: float, otherwise: float = 1.0) -> Array:
        values = np.full(self.size, otherwise)
        values[list(ranks)] = value
        return values.reshape(self)
