"""How much the probe would record, as native/surroundings.c chooses it, and the shared memory that this rests on."""

import os
import shutil
from pathlib import Path

from ccld_probe.agent._location import off_switch

from ._result import Result, failed, ok, warning
from ._rings import SPARED_BYTES

_SHARED_MEMORY = "/dev/shm"
# Kernel events make NCCL allocate a pool there, which has crashed it in a container's default 64 MiB.
_KERNEL_EVENTS_NEED_BYTES = 256 << 20
_LEVELS = {
    "calls": "calls, without their timing",
    "kernels": "calls and kernels",
    "links": "calls, kernels and network steps",
}
_ENLARGE = "Start the container with --shm-size 1g or --ipc host, or run `mount -o remount,size=1G /dev/shm`."


def is_off(directory: Path) -> bool:
    return _asked() == "off" or off_switch(directory) is not None


def check_detail(directory: Path) -> Result:
    if switch := off_switch(directory):
        return warning(f"{switch} turns the probe off, so new jobs run unwatched.", f"Remove {switch}.")
    asked = _asked()
    if asked == "off":
        return warning("CCLD_DETAIL=off turns the probe off, so jobs run unwatched.", "Unset CCLD_DETAIL.")
    if asked and asked not in _LEVELS:
        return warning(f"CCLD_DETAIL={asked} is ignored.", "Set it to off, calls, kernels or links, or unset it.")
    level = asked or ("calls" if _is_small() else "links")
    return ok(f"The probe is on, at `{level}`: {_LEVELS[level]}.")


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
    if not _is_small() or _asked() in ("off", "calls"):
        return ok(f"{seen}.")
    seen += f". Below {_KERNEL_EVENTS_NEED_BYTES >> 20} MiB,"
    if _asked() in _LEVELS:
        return warning(f"{seen} CCLD_DETAIL={_asked()} can crash NCCL.", f"Unset CCLD_DETAIL. Or: {_ENLARGE}")
    return warning(f"{seen} CCLD_DETAIL falls to `calls`, which sees no slow rank or link on NCCL.", _ENLARGE)


def _asked() -> str:
    return os.environ.get("CCLD_DETAIL", "").lower()


def _is_small() -> bool:
    return os.path.isdir(_SHARED_MEMORY) and 0 < shutil.disk_usage(_SHARED_MEMORY).total < _KERNEL_EVENTS_NEED_BYTES
