"""Whether the job's limits leave room for the watcher. The two share them, and the job comes first."""

import contextlib
import resource

from ccld_probe.hook._threads import cgroups, limit_within

# The watcher has up to this many threads, most of them gRPC's. It starts only if that is a tenth of what is free.
_WATCHER_THREADS = 40
_THREADS_TO_START = 10 * _WATCHER_THREADS
# The watcher uses about 150 MB.
_MEMORY_TO_START = 1 << 30
# Under these, gRPC and numpy abort.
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
            with contextlib.suppress(OSError, ValueError):  # it is the other version's file, or the limit is "max"
                if int((folder / name).read_text()) < _MEMORY_TO_START:
                    return "the cgroup's memory limit"
    return limit_within(_THREADS_TO_START)


def nearly_reached() -> str | None:
    """Return the name of a limit on threads that the job has grown close to, if there is one."""
    return limit_within(_WATCHER_THREADS)
