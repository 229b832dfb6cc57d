"""The job's ranks, and the process groups that share a pass. A single process with no process group also works."""

import contextlib
import weakref
from typing import Any, TypeVar

import torch
import torch.distributed as dist

_Value = TypeVar("_Value")
# This rank's process group, keyed by the default group and then by size. None if no group of that size has this rank.
_groups: "weakref.WeakKeyDictionary[Any, dict[int, dist.ProcessGroup | None]]" = weakref.WeakKeyDictionary()


class World:
    """Collectives over all of the job's ranks. Every rank must call the same collectives in the same order."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        joined = dist.is_available() and dist.is_initialized()
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)

    def parallel_sizes(self, max_size: int) -> list[int]:
        """Return the allowed group sizes. Their groups are nested or disjoint, so large to small cannot deadlock."""
        powers = {2**exponent for exponent in range(self.size.bit_length())}
        return sorted(size for size in powers | {self.size} if size <= max_size)

    def make_groups(self, sizes: list[int]) -> None:
        """Create the process groups. All ranks together get one too, to keep all-to-alls apart from reductions."""
        for size in sizes:
            if size > 1 and size not in (made := _groups.setdefault(dist.group.WORLD, {})):
                starts = range(0, self.size - size + 1, size)
                groups = [dist.new_group(list(range(at, at + size)), group_desc=f"dcp_{size}") for at in starts]
                made[size] = groups[self.rank // size] if self.rank // size < len(groups) else None

    def group(self, size: int) -> dist.ProcessGroup | None:
        """Return this rank's process group of `size` ranks, or None if it has none. This does not communicate."""
        return _groups[dist.group.WORLD][size] if size > 1 else None

    def gather(self, value: _Value) -> list[_Value]:
        values = [value] * self.size
        if self.size > 1:
            with self._on_device():
                dist.all_gather_object(values, value)
        return values

    def broadcast(self, value: _Value) -> _Value:
        """Return rank 0's `value` on every rank."""
        values = [value]
        if self.size > 1:
            with self._on_device():
                dist.broadcast_object_list(values, src=0)
        return values[0]

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.to(self.device)
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def _on_device(self) -> contextlib.AbstractContextManager[Any]:
        """Make this rank's GPU current. NCCL sends objects through the current GPU, which may be 0 on every rank."""
        return torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext()
