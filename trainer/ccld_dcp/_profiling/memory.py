"""Measures the extra memory that a pass allocates, on a GPU or the CPU."""

import contextlib
import os
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# The default memory limits. The rest is left for fragmentation on a GPU, and for other programs on a host.
_SHARE_OF_GPU, _SHARE_OF_HOST = 0.9, 0.5
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


@contextlib.contextmanager
def metered(device: torch.device) -> Iterator["_Allocator | _Storages"]:
    """Measure a pass without `torch.compile`, which would trace the meter, or give up on the model for good."""
    with torch.compiler.set_stance("force_eager"):
        if device.type == "cuda":
            yield _Allocator(device)
        else:
            with _Storages() as storages:
                yield storages


def in_use(device: torch.device) -> int:
    """Return the bytes allocated on a GPU, or 0 for the CPU, whose allocator keeps no count."""
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else 0


def default_limit(device: torch.device) -> int:
    if device.type == "cuda":
        return int(_SHARE_OF_GPU * (torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)))
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, ValueError):
        total = min(total, int(_CONTAINER_LIMIT.read_text()))
    return int(_SHARE_OF_HOST * total / int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


class _Allocator:
    def __init__(self, device: torch.device) -> None:
        self._device, self._start = device, in_use(device)
        torch.cuda.reset_peak_memory_stats(device)

    @property
    def current(self) -> int:
        return in_use(self._device) - self._start

    @property
    def peak(self) -> int:
        return torch.cuda.max_memory_allocated(self._device) - self._start


class _Storages(TorchDispatchMode):
    """Counts CPU memory by tracking every tensor that an operator returns. It misses operators' scratch space."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.current = self.peak = 0
        self._counted: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = _storages((args, kwargs))
        for key, storage in _storages(result).items():
            if key not in given and key not in self._counted:
                self._counted.add(key)
                self.current += storage.nbytes()
                weakref.finalize(storage, self._free, key, storage.nbytes())
        self.peak = max(self.peak, self.current)
        return result

    def _free(self, key: int, size: int) -> None:
        self._counted.discard(key)
        self.current -= size


def _storages(values: Any) -> dict[int, torch.UntypedStorage]:
    plain = (value for value in tree_leaves(values) if type(value) in (torch.Tensor, torch.nn.Parameter))
    return {id(storage): storage for storage in (each.untyped_storage() for each in plain if not each.is_sparse)}
