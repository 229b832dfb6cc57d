"""Checks CCLD_DETAIL, and the space in /dev/shm. native/nccl_mask.c chooses what the probe records from these two."""

import os
import shutil
from pathlib import Path

from ccld_probe.agent.ring.location import off_switch
from ccld_probe.agent.ring.space import SPARED_BYTES

from .result import Result, failed, ok, warning

_SHARED_MEMORY = "/dev/shm"
# The size of one of NCCL's shared memory pools, as in native/nccl_memory.c. NCCL crashes if a pool does not fit.
_POOL_BYTES = 35_000_000
_RANKS_OF_A_NODE = 8
_LEVELS = {
    "auto": "calls and network steps, timed by PyTorch or, where that is safe, by kernel events",
    "calls": "calls, without their timing",
    "kernels": "calls and kernels",
    "links": "calls, kernels and network steps",
}
_ENLARGE = "Start the container with --shm-size 1g or --ipc host, or run `mount -o remount,size=1G /dev/shm`."


def is_off(directory: Path) -> bool:
    return _requested_level() == "off" or off_switch(directory) is not None


def check_detail(directory: Path) -> Result:
    if switch := off_switch(directory):
        return warning(f"{switch} turns the probe off, so new jobs run unwatched.", f"Remove {switch}.")
    requested = _requested_level()
    if requested == "off":
        return warning("CCLD_DETAIL=off turns the probe off, so jobs run unwatched.", "Unset CCLD_DETAIL.")
    if requested and requested not in _LEVELS:
        return warning(
            f"CCLD_DETAIL={requested} is ignored.", "Set it to auto, off, calls, kernels or links, or unset it."
        )
    level = requested or "auto"
    return ok(f"The probe is on, at level `{level}`. It records {_LEVELS[level]}.")


def check_shared_memory() -> Result:
    try:
        total, _, free = shutil.disk_usage(_SHARED_MEMORY)
    except OSError as error:
        return warning(f"{_SHARED_MEMORY} cannot be read ({error.strerror}).", "Mount a tmpfs there, for NCCL.")
    if not total:
        return ok(f"{_SHARED_MEMORY} has no limit.")
    seen = f"{_SHARED_MEMORY} has {total >> 20:,} MiB, of which {free >> 20:,} are free"
    if free < SPARED_BYTES:
        return failed(f"{seen}. NCCL and data loaders need it.", f"Remove what old jobs left there. {_ENLARGE}")
    if free >= _RANKS_OF_A_NODE * _POOL_BYTES:
        return ok(f"{seen}.")
    return warning(
        f"{seen}. NCCL needs 34 MB for each rank of a communicator that spans nodes. If that does not fit, ccld turns "
        "kernel events off and removes its rings from there.",
        _ENLARGE,
    )


def _requested_level() -> str:
    return os.environ.get("CCLD_DETAIL", "").lower()
