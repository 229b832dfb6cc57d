"""Checks NCCL's version, what ccld can see with that version, and whether NCCL can load ccld's plugin."""

import os
from pathlib import Path

from ..environment import PROBE
from .child import Answer, ask, ask_job
from .result import Result, failed, ok, skipped, together, warning

Version = tuple[int, ...]

_LIBRARY = "libccld.so"
# NCCL's library is hundreds of megabytes, and may be on a network disk with a cold cache.
_LOADING_S = 20.0
# Each profiler interface and the first NCCL release that uses it. NCCL falls back to older interfaces.
_INTERFACES = {
    "ncclProfiler_v7": (2, 31),
    "ncclProfiler_v6": (2, 29),
    "ncclProfiler_v5": (2, 28),
    "ncclProfiler_v4": (2, 27),
}
_OLDEST, _FIRST_WITH_CALLS, _FIRST_WITH_ALLGATHERV, _NEWEST_TESTED = (2, 27), (2, 28), (2, 29), (2, 32)
_HOOK_ONLY = "ccld sees only PyTorch's calls, and no network links"


def check_nccl(torch: Answer) -> tuple[Result, Version | None]:
    if "nccl" in torch.facts and not torch.facts["nccl_path"]:
        version, origin = tuple(torch.facts["nccl"]), "built into PyTorch"
    else:
        facts, failure = ask_job("libnccl", _LOADING_S, torch.facts.get("nccl_path"))
        if failure:
            cure = "Reinstall NCCL, or take that copy off LD_LIBRARY_PATH."
            return failed(f"Loading {facts.get('path', 'NCCL')} {failure}.", cure), None
        if "version" not in facts:
            return skipped("NCCL was not found in PyTorch, on the library path or in a wheel."), None
        version = tuple(facts["version"])
        origin = "from a wheel" if "/" in facts["path"] else "on the library path"
        if "version" in torch.facts:
            origin = "loaded by PyTorch" if "nccl" in torch.facts else f"{origin}; PyTorch does not use it"
    return _version_result(version, f"NCCL {'.'.join(map(str, version))} ({origin})"), version


def _version_result(version: Version, nccl: str) -> Result:
    if version < _OLDEST:
        cure = "Use NCCL 2.27 or later, which comes with PyTorch 2.8 or later."
        return warning(f"{nccl} is too old for the plugin. {_HOOK_ONLY}.", cure)
    if version < _FIRST_WITH_CALLS:
        return ok(f"{nccl}: ccld sees calls and network steps. Only PyTorch's operations can be timed.")
    if version[:2] > _NEWEST_TESTED:
        cure = "Upgrade ccld, or try a short job under `ccld run` with NCCL_DEBUG=INFO."
        return warning(f"{nccl} is newer than any version that this ccld was tested with.", cure)
    return ok(f"{nccl}: ccld sees calls and network steps, and can time operations.")


def check_plugin(version: Version | None) -> Result:
    setting = os.environ.get("NCCL_PROFILER_PLUGIN", "")
    ours = Path(setting).name == _LIBRARY
    # A name without a directory refers to the copy that the hook loads.
    path = setting if ours and "/" in setting else str(PROBE / _LIBRARY)
    results = [_load(path, version)]
    other = os.environ.get("CCLD_NEXT_PROFILER", "") if ours or not setting else setting
    if setting.lower() == "none":
        results.append(warning(f"NCCL_PROFILER_PLUGIN is {setting}. {_HOOK_ONLY}.", "Unset NCCL_PROFILER_PLUGIN."))
    elif other and other.lower() != "none":
        results.append(ok(f"{other} gets NCCL's events too: ccld's plugin forwards them."))
    if "NCCL_ALLGATHERV_ENABLE" in os.environ and (version is None or version >= _FIRST_WITH_ALLGATHERV):
        seen = "NCCL_ALLGATHERV_ENABLE is set, and a job can hang if it is not the same on all of its nodes."
        results.append(warning(seen, "If an older ccld set it, remove it from all nodes at once, between jobs."))
    return together(results)


def _load(path: str, version: Version | None) -> Result:
    wanted = [symbol for symbol, since in _INTERFACES.items() if version is None or version >= since]
    facts, failure = ask("plugin", _LOADING_S, path, wanted)
    cure = "Reinstall ccld." if Path(path).parent == PROBE else f"Run `ccld env --install {Path(path).parent}`."
    if failure:
        return failed(f"Loading {path} {failure}.", cure)
    if not wanted:
        return skipped(f"{path} loads, but this NCCL would refuse it.")
    if not facts.get("symbols"):
        return failed(f"{path} does not export ccld's {wanted[0]}.", cure)
    if version is None:
        return ok(f"{path} loads, with {', '.join(facts['symbols'])}.")
    return ok(f"{path} loads, with the interface {facts['symbols'][0]} that this NCCL uses.")
