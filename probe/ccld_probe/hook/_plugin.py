"""Whether NCCL's operations are the plugin's to record, or the hook's, and what to tell the user if the hook's."""

from __future__ import annotations

import os

import torch.cuda.nccl

from . import _library

_OLDEST_NCCL = 2, 27
_OLDEST_TO_TAKE_A_PATH = 2, 27, 5
_LIBRARY = "libccld.so"


def help_nccl_find_it() -> None:
    """NCCL 2.27.3, which is PyTorch 2.8's, opens a plugin only by name. The hook has loaded ours under that name."""
    if not _obstacle() and _version() < _OLDEST_TO_TAKE_A_PATH:
        os.environ["NCCL_PROFILER_PLUGIN"] = _LIBRARY


def is_expected() -> bool:
    """Only a forecast. NCCL also takes variables from a file, and the NCCL that runs may not be torch's own."""
    return not _obstacle()


def warn_of_absence() -> None:
    if _someone_elses() and os.environ.get("CCLD_RUN"):
        return  # `ccld run` has said so
    cause = _obstacle() or f"it did not load {_setting()}. NCCL_DEBUG=INFO shows why"
    _library.warn(
        f"NCCL runs without ccld's plugin, because {cause}. ccld sees PyTorch's calls, but not when the GPU runs them: "
        "it can name a rank that calls something else, but only suspect a stalled one, and sees no slow rank or "
        "link.".encode(errors="replace")
    )


def _setting() -> str:
    return os.environ.get("NCCL_PROFILER_PLUGIN", "")


def _someone_elses() -> bool:
    return bool(_setting()) and os.path.basename(_setting()) != _LIBRARY


def _version() -> tuple[int, ...]:
    try:
        return tuple(torch.cuda.nccl.version()[:3])
    except (AttributeError, RuntimeError):  # torch was built without it
        return _OLDEST_TO_TAKE_A_PATH


def _obstacle() -> str:
    version = _version()
    if version < _OLDEST_NCCL:
        return "PyTorch's NCCL is {}, and the plugin needs {}.{}".format(".".join(map(str, version)), *_OLDEST_NCCL)
    if _someone_elses():
        return f"it loads one profiler, and NCCL_PROFILER_PLUGIN is {_setting()}. Unset that for a full diagnosis"
    return "" if _setting() else "NCCL_PROFILER_PLUGIN is not set. `ccld env` prints the line that sets it"
