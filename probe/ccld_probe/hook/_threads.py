"""Whether the hook may have a thread. Near a limit on threads, the job may need every one that is left."""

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
    return any(left < _SPARED_THREADS for left in (*_left_to_user(), *_left_in_cgroups()))


def _left_to_user() -> Iterator[int]:
    limit = resource.getrlimit(resource.RLIMIT_NPROC)[0]
    if limit == resource.RLIM_INFINITY:
        return
    with contextlib.suppress(OSError, ValueError, IndexError):
        # 0.24 0.33 1.38 2/311 48102: the node has 311 threads, which is usually proof enough.
        if limit - int(Path("/proc/loadavg").read_text().split()[3].partition("/")[2]) < _SPARED_THREADS:
            yield limit - sum(_own_threads(name) for name in os.listdir("/proc") if name.isdigit())


def _own_threads(pid: str) -> int:
    try:
        status = os.stat(f"/proc/{pid}/task")
    except OSError:  # it has ended
        return 0
    return status.st_nlink - 2 if status.st_uid == os.getuid() else 0


def _left_in_cgroups() -> Iterator[int]:
    for folder in _cgroups():
        with contextlib.suppress(OSError, ValueError):  # it has no such controller, or the limit is "max"
            yield int((folder / "pids.max").read_text()) - int((folder / "pids.current").read_text())


def _cgroups() -> Iterator[Path]:
    """Yield this process's cgroup and those above it, in versions 1 and 2."""
    with contextlib.suppress(OSError, ValueError):
        # 8:pids:/slurm/job_7, or 0::/system.slice/job_7
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in ("", "pids"):
                own = Path(path.lstrip("/"))
                yield from (Path("/sys/fs/cgroup", controllers, folder) for folder in (own, *own.parents))
