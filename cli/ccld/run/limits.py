"""Checks whether there is room for the watcher within the job's resource limits. The job always comes first."""

import contextlib
import resource

from ccld_probe.hook._threads import cgroups, limit_within

# The watcher has up to this many threads, mostly gRPC's. It starts only if ten times as many are free.
_WATCHER_THREADS = 40
_THREADS_TO_START = 10 * _WATCHER_THREADS
# The watcher uses about 150 MB.
_MEMORY_TO_START = 1 << 30
# Below these limits, gRPC and numpy abort.
_PROCESS_LIMITS = (
    (resource.RLIMIT_NOFILE, 128, "ulimit -n"),
    (resource.RLIMIT_AS, 2 << 30, "ulimit -v"),
    (resource.RLIMIT_DATA, 1 << 30, "ulimit -d"),
)


def too_low() -> str | None:
    """Return the name of a limit that is too low for the watcher to start, if there is one."""
    for which, needed, name in _PROCESS_LIMITS:
        if 0 <= resource.getrlimit(which)[0] < needed:
            return f"`{name}`"
    for folder in cgroups("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):  # the file is for the other cgroup version, or says "max"
                if int((folder / name).read_text()) < _MEMORY_TO_START:
                    return "the cgroup's memory limit"
    return limit_within(_THREADS_TO_START)


def nearly_reached() -> str | None:
    """Return the name of a thread limit that the job is close to, if there is one."""
    return limit_within(_WATCHER_THREADS)
