"""Whether NCCL's operations are the plugin's to record, or the hook's, and what to tell the user if it is absent."""

from __future__ import annotations

import functools
import os

import torch.cuda.nccl

from . import _library

_OLDEST_NCCL = 2, 27
_OLDEST_TO_TAKE_A_PATH = 2, 27, 5
_OLDEST_WITH_SAFE_KERNEL_EVENTS = 2, 28
_LIBRARY = "libccld.so"


@functools.cache
def hook_follows() -> bool:
    """Return whether the hook follows PyTorch's operations on the GPU: by default, and for want of kernel events."""
    detail = _library.detail()
    if not torch.backends.cuda.is_built() or detail == _library.DETAIL_CALLS:
        return False
    no_kernel_events = _obstacle() or torch.version.hip or _version() < _OLDEST_WITH_SAFE_KERNEL_EVENTS
    return bool(detail == _library.DETAIL_AUTO or no_kernel_events)


def help_nccl_find_it() -> None:
    """NCCL 2.27.3, which is PyTorch 2.8's, opens a plugin only by name. The hook has loaded ours under that name."""
    if not _obstacle() and _version() < _OLDEST_TO_TAKE_A_PATH:
        os.environ["NCCL_PROFILER_PLUGIN"] = _LIBRARY


def is_expected() -> bool:
    """Only a forecast. NCCL also takes variables from a file, and the NCCL that runs may not be torch's own."""
    return not _obstacle()


def check_presence() -> None:
    """Warn if the plugin is absent after a followed call, by which time NCCL has made a communicator."""
    if not _library.plugin_loaded():
        _warn("ccld follows PyTorch's operations, but sees neither NCCL's network steps nor other communicators.")


def warn_of_absence() -> None:
    _warn(
        "ccld sees PyTorch's calls, but not when the GPU runs them. It can name a rank that calls a different "
        "collective, but a stalled rank may only be a suspect, and slow ranks and links are not found."
    )


def _warn(consequence: str) -> None:
    cause = _obstacle() or f"it did not load {_setting()}. NCCL_DEBUG=INFO shows why"
    _library.warn(f"NCCL runs without ccld's plugin, because {cause}. {consequence}".encode(errors="replace"))


def _setting() -> str:
    return os.environ.get("NCCL_PROFILER_PLUGIN", "")


def _version() -> tuple[int, ...]:
    """Return the version of the NCCL that is loaded where PyTorch tells, and else of the one that it was built with."""
    try:
        running = getattr(getattr(torch.distributed, "ProcessGroupNCCL", None), "get_runtime_nccl_version", None)
        return tuple((running or torch.cuda.nccl.version)()[:3])
    except (AttributeError, RuntimeError):  # torch was built without it
        return _OLDEST_TO_TAKE_A_PATH


def _obstacle() -> str:
    version = _version()
    if version < _OLDEST_NCCL:
        return "PyTorch's NCCL is {}, and the plugin needs {}.{}".format(".".join(map(str, version)), *_OLDEST_NCCL)
    if _setting() and os.path.basename(_setting()) != _LIBRARY:
        return f"NCCL_PROFILER_PLUGIN is {_setting()}. Name that profiler in CCLD_NEXT_PROFILER to run both"
    return "" if _setting() else "NCCL_PROFILER_PLUGIN is not set. `ccld env` prints the line that sets it"
