"""Whether the job's limits leave room for the watcher. The two share them, and the job comes first."""

import contextlib
import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path

# The watcher has up to this many threads, most of them gRPC's. It starts only if that is a tenth of what is free.
WATCHER_TASKS = 40
_TASKS_TO_START = 10 * WATCHER_TASKS
# The watcher uses about 150 MB.
_MEMORY_TO_START = 1 << 30
# Under these, gRPC and numpy abort.
_PROCESS_LIMITS = (
    (resource.RLIMIT_NOFILE, 128, "ulimit -n"),
    (resource.RLIMIT_AS, 2 << 30, "ulimit -v"),
    (resource.RLIMIT_DATA, 1 << 30, "ulimit -d"),
)


def shortage() -> str | None:
    """Return which limit is too low for the watcher to start, if any is."""
    for which, needed, name in _PROCESS_LIMITS:
        if _soft_limit(which) < needed:
            return f"`{name}` is too low for ccld"
    for folder in _cgroups("memory"):
        if min(_number(folder / "memory.max"), _number(folder / "memory.limit_in_bytes")) < _MEMORY_TO_START:
            return "the cgroup's memory limit leaves no room for ccld"
    return task_shortage(_TASKS_TO_START)


def task_shortage(needed: int) -> str | None:
    """Return which limit allows fewer than so many more threads, if any does."""
    for folder in _cgroups("pids"):
        if _number(folder / "pids.max") - _number(folder / "pids.current", 0) < needed:
            return "the cgroup's pids.max leaves no room for ccld's threads"
    limit = _soft_limit(resource.RLIMIT_NPROC)
    with contextlib.suppress(OSError):
        # 0.52 0.41 0.30 2/1183 90211
        on_the_host = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[2])
        # The limit does not bind root. Counting one user's tasks is slow, so it is done only where it can matter.
        if os.getuid() and limit - on_the_host < needed and limit - _tasks_of_this_user() < needed:
            return "`ulimit -u` leaves no room for ccld's threads"
    return None


def _soft_limit(which: int) -> float:
    limit, _ = resource.getrlimit(which)
    return math.inf if limit == resource.RLIM_INFINITY else limit


def _tasks_of_this_user() -> int:
    tasks = 0
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            threads = os.stat(f"/proc/{pid}/task")
            tasks += threads.st_nlink - 2 if threads.st_uid == os.getuid() else 0
    return tasks


def _number(path: Path, otherwise: float = math.inf) -> float:
    try:
        return int(path.read_text())
    except (OSError, ValueError):  # no such controller here, or "max"
        return otherwise


def _cgroups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and of those above it, under cgroup v1 and v2."""
    with contextlib.suppress(OSError):
        for line in os.fsdecode(Path("/proc/self/cgroup").read_bytes()).splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                # In a container the mount may begin at the container's own cgroup, which is then the last of these.
                own = Path(path.lstrip("/"))
                yield from (Path("/sys/fs/cgroup", controllers, folder) for folder in (own, *own.parents))
