"""Detects that a process's cgroup is frozen, as by `docker pause`. In /proc such a process only seems asleep."""

import contextlib

from . import cgroups, proc

# For each version of cgroups: the state file, and its contents if the cgroup or an ancestor is frozen.
_FROZEN_STATES = {1: ("freezer.state", (b"FROZEN", b"FREEZING")), 2: ("cgroup.events", (b"frozen 1",))}

# The kernel functions in which cgroup v2 parks a frozen thread. The first may be inlined into the second.
_V2_TRAPS = (b"do_freezer_trap", b"get_signal")


def is_frozen(pid: int) -> bool:
    # An agent in a pod has only its own cgroup mounted, but may see where the process sleeps.
    with contextlib.suppress(OSError):
        if proc.read_line(f"/proc/{pid}/wchan").startswith(_V2_TRAPS):
            return True
    for version, folder in cgroups.folders(pid, "freezer"):
        name, states = _FROZEN_STATES[version]
        with contextlib.suppress(OSError):  # the root cgroup has no such file, and a mount may be covered
            state = proc.read_line(f"{folder}/{name}")
            if any(frozen in state for frozen in states):
                return True
    return False
