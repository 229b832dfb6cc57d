"""Runs every check, each within a limit."""

import threading
import time
from collections.abc import Callable
from pathlib import Path

from ccld_probe.agent._credentials import Credentials

from ._analyzer import check_analyzer
from ._detail import check_detail, check_shared_memory, is_off
from ._gpus import check_gpus, free_gpus
from ._nccl import check_nccl, check_plugin
from ._ports import check_ports
from ._pytorch import ask_pytorch, check_launch, check_pytorch, measured_launch
from ._result import Outcome, Result, failed
from ._rings import check_agent, check_rings
from ._stacks import check_stacks
from ._survey import survey

# Beyond the limits of py-spy and of the call to the analyzer. What takes longer waits for a file system.
_THREADS_LIMIT_S = 15.0


def check_node(directory: Path, analyzer: str | None, credentials: Credentials, *, passive: bool) -> Outcome:
    found = survey()
    gpus, free = len(found.hardware.gpus), free_gpus(found)
    node = _side_by_side(
        detail=lambda: check_detail(directory),
        ring_directory=lambda: check_rings(directory, max(gpus, 1)),
        shared_memory=check_shared_memory,
        agent=lambda: check_agent(directory, expected=analyzer is not None),
        stacks=check_stacks,
        analyzer=lambda: check_analyzer(analyzer, credentials),
    )
    # With nothing else under way, since launches are timed.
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


def _side_by_side(**checks: Callable[[], Result]) -> dict[str, Result]:
    """On daemon threads, which an executor's are not: one that hangs must not keep the process."""
    late = failed(f"It did not end in {_THREADS_LIMIT_S:g} s.", "Look for a file system that hangs, or an overload.")
    results = dict.fromkeys(checks, late)

    def run(name: str) -> None:
        try:
            results[name] = checks[name]()
        except OSError as error:
            results[name] = failed(f"It could not be checked ({error}).", "Check /proc and this user's `ulimit -a`.")

    threads = [threading.Thread(target=run, args=(name,), name=f"ccld-{name}", daemon=True) for name in checks]
    for thread in threads:
        thread.start()
    deadline = time.monotonic() + _THREADS_LIMIT_S
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    return dict(results)
