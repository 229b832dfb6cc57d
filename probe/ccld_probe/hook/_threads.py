"""How near a process is to its limits on threads. Near one, the job may need every thread that is left."""

from __future__ import annotations

import contextlib
import os
import resource
from collections.abc import Iterator
from pathlib import Path

# Enough for the groups, data loaders and thread pools that a rank starts after its first collective.
_SPARED_THREADS = 128
SCARCE = f"this process is within {_SPARED_THREADS} threads of its limit (`ulimit -u`, or its cgroup's pids.max)"


def are_scarce() -> bool:
    return limit_within(_SPARED_THREADS) is not None


def limit_within(threads: int) -> str | None:
    """Return the name of a limit that allows fewer than so many more threads, if there is one."""
    for folder in cgroups("pids"):
        with contextlib.suppress(OSError, ValueError):  # it has no such controller, or the limit is "max"
            if int((folder / "pids.max").read_text()) - int((folder / "pids.current").read_text()) < threads:
                return "the cgroup's pids.max"
    limit = resource.getrlimit(resource.RLIMIT_NPROC)[0]
    if limit == resource.RLIM_INFINITY or not os.getuid():  # it does not bind root
        return None
    with contextlib.suppress(OSError, ValueError, IndexError):
        # 0.24 0.33 1.38 2/311 48102: the node has 311 threads, which is usually proof enough.
        on_node = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[2])
        if limit - on_node < threads and limit - sum(map(_own_threads, os.listdir("/proc"))) < threads:
            return "`ulimit -u`"
    return None


def _own_threads(name: str) -> int:
    with contextlib.suppress(OSError):  # it has ended
        if name.isdigit() and (status := os.stat(f"/proc/{name}/task")).st_uid == os.getuid():
            return status.st_nlink - 2
    return 0


def cgroups(controller: str) -> Iterator[Path]:
    """Yield this process's cgroup and those above it, in versions 1 and 2."""
    with contextlib.suppress(OSError, ValueError):
        # 8:pids:/slurm/job_7, or 0::/system.slice/job_7
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in ("", controller):
                # In a container the mount may begin at the container's own cgroup, which is then the last of these.
                own = Path(path.lstrip("/"))
                yield from (Path("/sys/fs/cgroup", controllers, folder) for folder in (own, *own.parents))
