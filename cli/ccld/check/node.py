"""Runs all checks of `ccld check`, each with a time limit."""

import threading
import time
from collections.abc import Callable
from pathlib import Path

from ccld_probe.agent.uplink.credentials import Credentials

from .analyzer import check_analyzer
from .detail import check_detail, check_shared_memory, is_off
from .gpus import check_gpus, free_gpus
from .nccl import check_nccl, check_plugin
from .ports import check_ports
from .pytorch import ask_pytorch, check_launch, check_pytorch, measured_launch
from .result import Outcome, Result, failed
from .rings import check_agent, check_rings
from .stacks import check_stacks
from .survey import survey

# Longer than the timeouts of py-spy and of the analyzer call. A check that takes longer is blocked on a file system.
_THREADS_LIMIT_S = 15.0


def check_node(directory: Path, analyzer: str | None, credentials: Credentials, *, passive: bool) -> Outcome:
    found = survey()
    gpus, free = len(found.hardware.gpus), free_gpus(found)
    node = _in_parallel(
        detail=lambda: check_detail(directory),
        ring_directory=lambda: check_rings(directory, max(gpus, 1)),
        shared_memory=check_shared_memory,
        agent=lambda: check_agent(directory, expected=analyzer is not None),
        stacks=check_stacks,
        analyzer=lambda: check_analyzer(analyzer, credentials),
    )
    # This runs alone, because it times kernel launches.
    torch = ask_pytorch(free, launching=not passive)
    nccl, version = check_nccl(torch)
    results = {
        "pytorch": check_pytorch(torch, off=node["detail"].status == "warning" and is_off(directory)),
        "nccl": nccl,
        "plugin": check_plugin(version),
        **node,
        "gpus": check_gpus(found),
        "nics": check_ports(found),
        "launch": check_launch(torch, gpus, free, passive=passive),
    }
    return Outcome(results, measured_launch(torch))


def _in_parallel(**checks: Callable[[], Result]) -> dict[str, Result]:
    """Run the checks at the same time, and return their results by name.

    They run on daemon threads and not in an executor, so that a check that hangs cannot keep the process from exiting.
    """
    late = failed(f"The check took over {_THREADS_LIMIT_S:g} s.", "Look for a hung file system or a high load.")
    results = dict.fromkeys(checks, late)

    def run(name: str) -> None:
        try:
            results[name] = checks[name]()
        except OSError as error:
            results[name] = failed(f"The check could not run ({error}).", "Check /proc and this user's `ulimit -a`.")

    threads = [threading.Thread(target=run, args=(name,), name=f"ccld-{name}", daemon=True) for name in checks]
    for thread in threads:
        thread.start()
    deadline = time.monotonic() + _THREADS_LIMIT_S
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    return dict(results)
