"""Reports what PyTorch was built with, whether it loads ccld's hook, and how long a kernel launch takes."""

from __future__ import annotations

import re
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

# Enough to make one synchronization negligible, but too few to fill CUDA's queue, which would block launches.
_LAUNCHES = 500
# The median of the rounds ignores the first, which loads the kernel, and any that were preempted.
_ROUNDS = 9


def answer(launching: bool, free_gpus: list[str] | None) -> Iterator[dict[str, object]]:
    """Yield facts about PyTorch, then time launches if `launching`. If `free_gpus` lists UUIDs, use only those GPUs."""
    try:
        import torch
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        return
    if torch.__file__ is None:  # an unrelated folder named torch
        return
    distributed = torch.distributed.is_available()
    hooked = distributed and torch.distributed.init_process_group.__globals__["__name__"].startswith("_ccld_hook.")
    facts = {"version": str(torch.__version__), "cuda": torch.version.cuda, "distributed": distributed}
    yield facts | {"hooked": hooked}
    if distributed and torch.distributed.is_nccl_available():
        # Through LD_LIBRARY_PATH or LD_PRELOAD, PyTorch may load a different NCCL than it was built with.
        mapped = re.search(r"/.*/libnccl\.so[.\d]*$", Path("/proc/self/maps").read_text(errors="replace"), re.MULTILINE)
        yield {"nccl": torch.cuda.nccl.version()[:3], "nccl_path": mapped and mapped[0]}
    if launching:
        yield from _launch(torch, free_gpus)


def _launch(torch: Any, free_gpus: list[str] | None) -> Iterator[dict[str, object]]:
    torch.set_num_threads(1)
    # Neither counting devices nor reading their properties makes a context.
    visible = range(torch.cuda.device_count() if free_gpus != [] and torch.cuda.is_available() else 0)
    uuids = {index: f"GPU-{getattr(torch.cuda.get_device_properties(index), 'uuid', '')}" for index in visible}
    index = next((index for index, uuid in uuids.items() if free_gpus is None or uuid in free_gpus), None)
    if index is None:
        device, synchronize = "cpu", torch.cpu.synchronize
        yield {"device": device}
    else:
        device, synchronize = f"cuda:{index}", torch.cuda.synchronize
        yield {"device": device, "device_name": torch.cuda.get_device_name(index)}
        torch.cuda.set_device(index)
    number = torch.zeros(1, device=device)

    def sequential() -> None:
        for _ in range(_LAUNCHES):
            number.add_(1)
        synchronize()

    def synchronized() -> None:
        for _ in range(_LAUNCHES):
            number.add_(1)
            synchronize()

    # Alternate the two, so that a GPU clock that is still rising favours neither.
    rounds = [(_us_per_launch(sequential), _us_per_launch(synchronized)) for _ in range(_ROUNDS)]
    yield {"launch_us": [round(statistics.median(times), 2) for times in zip(*rounds)]}


def _us_per_launch(launches: Callable[[], None]) -> float:
    began_ns = time.perf_counter_ns()
    launches()
    return (time.perf_counter_ns() - began_ns) / 1000 / _LAUNCHES
