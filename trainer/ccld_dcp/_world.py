"""The ranks of the job, and the groups that share a pass. It works with no process group too."""

import contextlib
import weakref
from typing import Any, TypeVar

import torch
import torch.distributed as dist

_Value = TypeVar("_Value")
# By default group, then by size: this rank's group, or None where it is left over.
_groups: "weakref.WeakKeyDictionary[Any, dict[int, dist.ProcessGroup | None]]" = weakref.WeakKeyDictionary()


class World:
    """Every rank has to call the same methods, in the same order."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        joined = dist.is_available() and dist.is_initialized()
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)

    def parallel_sizes(self, most: int) -> list[int]:
        """Any two groups of these sizes are nested or apart, so ranks that go from large to small never deadlock."""
        powers = {2**exponent for exponent in range(self.size.bit_length())}
        return sorted(size for size in powers | {self.size} if size <= most)

    def make_groups(self, sizes: list[int]) -> None:
        """Even the whole world gets a group of its own, where no reduction of gradients can get between exchanges."""
        for size in sizes:
            if size > 1 and size not in (made := _groups.setdefault(dist.group.WORLD, {})):
                starts = range(0, self.size - size + 1, size)
                groups = [dist.new_group(list(range(at, at + size)), group_desc=f"dcp_{size}") for at in starts]
                made[size] = groups[self.rank // size] if self.rank // size < len(groups) else None

    def group(self, size: int) -> dist.ProcessGroup | None:
        """This rank's, out of those made. Not a collective."""
        return _groups[dist.group.WORLD][size] if size > 1 else None

    def gather(self, value: _Value) -> list[_Value]:
        values = [value] * self.size
        if self.size > 1:
            with self._on_device():
                dist.all_gather_object(values, value)
        return values

    def first(self, value: _Value) -> _Value:
        """Rank 0's."""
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
        """NCCL sends objects through the current device, which the user may have left at 0 on every rank."""
        return torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext()
